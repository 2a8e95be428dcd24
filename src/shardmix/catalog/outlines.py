"""A shard's outline: what building a mix would learn from its start, as the shared index keeps it.

An outline has facts about the samples, and none that depends on a mix's settings. It is plain JSON.
It may end before the shard does, or lack a fact. Then the shard itself is read, and so an outline
changes only what building a mix costs. `report/outlining.py` records it, and docs/formats.md
describes the file.
"""

import functools
import json
import zlib
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter

from shardmix.catalog import shared_index
from shardmix.catalog.listing import Origin
from shardmix.config.storage import Limits
from shardmix.formats.column_sizes import ColumnSizes
from shardmix.storage.storage import Storage

SUFFIX = "outline"
# It rises whenever a fact is found in another way. A file of any other version is passed over.
_VERSION = 1
_MOST_BYTES = 2**23  # of its JSON, which may take 25 times as much once it is parsed
_MOST_GROUPS = 2**22  # of a shard's rows. They are stored as runs, and listed in memory
_MOST_ROWS = 2**32
_MOST_COLUMN_BYTES = 2**48
_MOST_PROBED_BYTES = 2**30
_Count = Annotated[int, Field(ge=0, lt=2**40)]

# The values of `OpenShard.placeholders`, and one for any other value that is not null.
PLACEHOLDERS: dict[str, Any] = {
    "unknown": None,
    "bytes": b"",
    "arrays": [[]],
    "integers": [0],
    "plain": "",
}


class Unanswered(Exception):
    """An outline lacks what is asked for, so its shard has to be read."""


class ValueOutline(NamedTuple):
    """Stands in for one field of one sample.

    Args:
        nbytes: The size of the value.
        is_jpeg: Whether it is bytes that start like a JPEG.
        holds_image: What the function of that name says about it.
        decoding: What decoders make of it (see `process/inference/value_outlines.py`).
    """

    nbytes: _Count
    is_jpeg: bool
    holds_image: bool
    decoding: dict[str, Any]


class SampleOutline(NamedTuple):
    """One of a shard's first samples. A value that is null or cannot be read is None."""

    position: _Count  # in the shard
    key: str | None
    values: dict[str, ValueOutline | None]


class Outline(NamedTuple):
    """The facts about one shard's start.

    Args:
        glances: The fields of its first samples, with each value as a name in `PLACEHOLDERS`. They
            are pairs of such a sample and how often it comes in a row.
        has_all_glances: Whether `peek_at_fields` would yield no more than those.
        samples: Its first samples, or None if they were too costly to read.
        has_all_samples: Whether those reach to the next entry point, or the end.
        key: The column that their keys are from, unless the format stores keys.
        sizes: Those of its columns, if it has any.
    """

    glances: list[tuple[dict[str, str], Annotated[int, Field(gt=0, le=2**16)]]]
    has_all_glances: bool
    samples: list[SampleOutline] | None
    has_all_samples: bool
    key: str | None
    sizes: ColumnSizes | None


def _identity(fingerprint: int, limits: Limits) -> dict[str, Any]:
    """Return what a file must state to be of use. Other limits may refuse other samples."""
    stated = limits.model_dump(exclude_defaults=True, exclude={"auto_index_bytes"})
    return {"version": _VERSION, "of": f"{fingerprint:016x}", "limits": stated}


def encode(outline: Outline, fingerprint: int, limits: Limits) -> bytes:
    """Return the file with a shard's outline, which was recorded under these `limits`."""
    return zlib.compress(json.dumps(_identity(fingerprint, limits) | outline._asdict()).encode())


def decode(data: bytes | None, fingerprint: int, limits: Limits) -> Outline | None:
    """Return the outline in a file, or None if that is absent, corrupt or out of date."""
    try:
        decompressor = zlib.decompressobj()
        document = json.loads(decompressor.decompress(data or b"", _MOST_BYTES))
        identity = _identity(fingerprint, limits)
        if not decompressor.eof or {name: document.pop(name) for name in identity} != identity:
            return None
        outline = _validator().validate_python(document)
        return outline if outline.sizes is None or _are_possible(outline.sizes) else None
    except (zlib.error, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


@functools.cache
def _validator() -> TypeAdapter[Outline]:
    """Return what checks the types in a file, but for those of `ValueOutline.decoding`."""
    return TypeAdapter(Outline)


def _are_possible(sizes: ColumnSizes) -> bool:
    """Tell whether a shard could have these sizes. Lists of other lengths raise ValueError."""
    groups = sizes.groups
    if not all(0 <= rows < _MOST_ROWS and times > 0 for rows, times in groups):
        return False
    return (
        sum(times for _, times in groups) <= _MOST_GROUPS
        and sum(rows * times for rows, times in groups) < _MOST_ROWS
        and 0 < sizes.rows < _MOST_ROWS
        and 0 <= sizes.probed_rows < _MOST_ROWS
        and all(
            0 <= stored < _MOST_COLUMN_BYTES
            and 0 <= decompressed < _MOST_COLUMN_BYTES
            and 0 <= probed < _MOST_PROBED_BYTES
            for stored, decompressed, probed in sizes.columns.values()
        )
    )


class OutlineFiles:
    """Fetches the outlines of a catalog's shards, each once. It keeps them compressed."""

    def __init__(self) -> None:
        self._files: dict[str, bytes | None] = {}  # by URL

    def find(self, storage: Storage, origin: Origin, row: Any) -> Outline | None:
        """Return the outline of the shard with this origin and row, if its index has one."""
        if origin.offsets != "index" or origin.version == 1:
            return None
        url = shared_index.part_file(origin.place, int(row["part"]), SUFFIX)
        if url not in self._files:
            self._files[url] = storage.find(url)
        return decode(self._files[url], int(row["mark"]), storage.limits)
