"""What the first samples of a subset have settled about its fields. The mix keeps it, and hands it to its workers."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from shardmix.config.decoding import Kind

Shape: TypeAlias = tuple[int, ...]

# How much of a later image is looked at, to notice that it does not fit its field's kind.
Watch: TypeAlias = Literal["nothing", "header", "pixels"]


class SettledField(NamedTuple):
    """The kind of a field that is decoded under `auto`, or that is sound with no rate given."""

    kind: Kind
    watch: Watch = "nothing"
    shapes: frozenset[Shape] = frozenset()  # of the arrays in its first samples
    shapes_vary: bool = False  # from one of those samples to another


SettledFields: TypeAlias = Mapping[str, SettledField]  # by the names in the batch
