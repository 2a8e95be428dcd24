"""The kinds that were inferred for a subset's fields. A mix hands them to its workers.

`process/inference/` infers them from the subset's first samples.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from shardmix.config.decoding import Kind

Shape: TypeAlias = tuple[int, ...]

# How much of each later image is inspected, to notice one that does not fit its field's kind.
ImageCheck: TypeAlias = Literal["nothing", "header", "pixels"]


class InferredKind(NamedTuple):
    """What the first samples show about a field under `auto`, or under `audio` with no rate."""

    kind: Kind
    image_check: ImageCheck = "nothing"
    shapes: frozenset[Shape] = frozenset()  # of the field's arrays in the first samples
    shapes_vary: bool = False  # whether those shapes differ between the first samples


InferredKinds: TypeAlias = Mapping[str, InferredKind]  # by the field's name in the batch
