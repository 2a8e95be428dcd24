"""The per-sample values for the lengths of clips, which may differ between a sample's entries."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue
from shardmix.catalog.selecting.values.entry_values import (
    content_of_file,
    fields_on_the_way,
    find_values,
    seconds_of,
)
from shardmix.config.clips import is_path, readings_of
from shardmix.config.decoding import Kind
from shardmix.config.settings import Settings
from shardmix.config.subset import SubsetSettings, choices_in
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import ShardFormat
from shardmix.util.text import printable

_DECIMALS = 6  # of a difference of times, so that 2.3 - 0.3 fits a budget of 2


class StoredSpan(NamedTuple):
    """A length that is stored as a number, or as an end and a start. It may be one per entry."""

    path: str  # of the length or the end
    start: float | str  # what is subtracted from that
    expand: str | None

    def in_its_shards(self, subset: SubsetSettings) -> tuple[str | None, "StoredSpan"]:
        """Return the join that stores the times, or None for the subset, and their paths there."""
        join, _ = subset.source_of(readings_of(self.path, self.expand)[0])

        def in_shards(path: str) -> str:
            source, path_there = subset.source_of(path)
            if source not in (None, join):
                raise ConfigError(
                    f"{printable(self.path)} and {printable(path)} give a clip's length, so they "
                    "must come from the same shards"
                )
            return path_there

        start = in_shards(self.start) if isinstance(self.start, str) else self.start
        expand = self.expand and subset.source_of(self.expand)[1]
        return join, StoredSpan(in_shards(self.path), start, expand)


def clip_length_of(settings: Settings, subset: str, name: str) -> StoredSpan | float | None:
    """Return where the length is stored that `length` or `pack.by` names, if it is a clip's.

    A number is the fixed length of a clip, which a short file does not reach. None means that the
    name stands for a length of the whole sample.
    """
    expand = settings.subsets[subset].expand
    samples = settings.for_samples_of(subset)
    decode = samples.decode or {}
    is_of_entries = expand is not None and name.startswith(f"{expand}.")
    if is_of_entries or any(kind.seconds == name for kind in decode.values()):
        return StoredSpan(name, 0.0, expand)

    names = [name, *choices_in((samples.fields or {}).get(name, name)), "*"]
    kind = next((decode[each] for each in names if each in decode), None)
    if kind is None or not kind.is_timed:
        return None
    with_clips = [each for each in (kind, *decode.values()) if each.has_clip]
    start = next((each.start for each in with_clips if each.start is not None), 0.0)
    for each in with_clips:
        if each.start in (None, start) and (length := _length_in(each, start, expand)):
            return length
        if each is kind and kind.frames and kind.stride:
            raise ConfigError(
                f"subset {printable(subset)!r}: the length is that of {printable(name)}, whose "
                "frames and stride do not say how many seconds it has. Set seconds too"
            )
    return None


def _length_in(kind: Kind, start: float | str, expand: str | None) -> StoredSpan | float | None:
    if isinstance(kind.seconds, str):
        return StoredSpan(kind.seconds, 0.0, expand)
    if isinstance(kind.end, str):
        return StoredSpan(kind.end, start, expand)
    if kind.frames and kind.fps:
        return min(kind.frames / kind.fps, kind.seconds or float("inf"))
    return kind.seconds or (kind.end and kind.end - (0 if is_path(start) else float(start)))


class SpanLengths(SampleValue):
    """A sample's length by a `StoredSpan`, or a list with that of each of its entries."""

    is_costly = True
    is_worth_encoding = False

    def __init__(self, span: StoredSpan) -> None:
        super().__init__(f"__span__={json.dumps(span)}", span.path)
        self._span = span
        self._paths = [time for time in (span.path, span.start) if isinstance(time, str)]

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        ways = (fields_on_the_way(path, self._span.expand, stored) for path in self._paths)
        return list(dict.fromkeys(field for way in ways for field, _ in way))

    def compute(self, block: FieldBlock) -> Values:
        columns = {
            field: block.columns.values(field) for field in self.fields(block.fields, block.format)
        }
        lengths: list[Any] = []
        for position in range(len(block)):
            try:
                contents = {
                    field: _content(field, column[position], block)
                    for field, column in columns.items()
                }
                lengths.append(self._of_sample(contents))
            except DataError as error:
                lengths.append(error)
        return Values(lengths)

    def _of_sample(self, contents: dict[str, Any]) -> Any:
        def values_of(time: float | str) -> Any:
            if not isinstance(time, str):
                return time
            return find_values(time, self._span.expand, contents, contents.__getitem__)

        ends = values_of(self._span.path)
        starts = values_of(self._span.start)

        def length_of(entry: int) -> float | None:
            start, end = seconds_of(starts, entry), seconds_of(ends, entry)
            if start is None or end is None or end <= start:
                return None
            return round(end - start, _DECIMALS) if start else end

        counts = [len(values) for values in (starts, ends) if isinstance(values, list)]
        return list(map(length_of, range(max(counts)))) if counts else length_of(0)


def _content(field: str, stored: Any, block: FieldBlock) -> Any:
    if isinstance(stored, DataError):
        raise stored
    return content_of_file(field, stored, block.limits) if block.format.fields_are_files else stored


class CappedLength(SampleValue):
    """The length of a file, or that of its clip if the file is longer."""

    is_costly = True

    def __init__(self, of_file: SampleValue, seconds: float) -> None:
        super().__init__(f"__at most {seconds!r}__={of_file.cache_key}", of_file.name)
        self.looks_into_files = of_file.looks_into_files
        self._of_file = of_file
        self._seconds = seconds

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        return self._of_file.fields(stored, shard_format)

    def compute(self, block: FieldBlock) -> Values:
        lengths = self._of_file.compute(block).to_list()
        return Values([self._capped(length) for length in lengths])

    def _capped(self, length: Any) -> Any:
        return min(length, self._seconds) if isinstance(length, int | float) else length
