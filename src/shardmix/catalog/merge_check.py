"""Refuses tars in which dots in the files' names have merged several samples into one."""

import contextlib
import itertools
from collections.abc import Collection, Generator, Iterable, Sequence, Set
from dataclasses import dataclass, field

from shardmix.catalog.shard_start import peek_at_fields
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import FIELD, ShardFormat
from shardmix.formats.links import refuse_skipped_links
from shardmix.formats.merging import (
    FieldCensus,
    doubtful_parts,
    parts_of,
    pattern_of,
    unknown_parts,
)
from shardmix.formats.offsets import Offsets
from shardmix.formats.packed_pages import PAGE
from shardmix.storage.storage import Storage
from shardmix.util.arrays import starts_of
from shardmix.util.text import first_few, printable

_ENOUGH_SAMPLES = 16  # to tell which parts come again
_ENOUGH_FILES = 2**12  # of another shard, which may be one endless sample


@dataclass
class MergeCheck:
    """Examines the tars of one subset or join, and raises `ConfigError` if samples were merged.

    Most fields give no reason for doubt, and then nothing is read. Parts (see `formats/merging.py`)
    that have proved real are remembered, so data with ``left.jpg`` and ``right.jpg`` is examined
    once. The errors leave it to the caller to name the shard.
    """

    format: ShardFormat
    first_shards: list[str]  # show what is usual, since a last shard may have too few samples
    real: frozenset[str]  # the patterns of the parts that are known to be real
    passed: set[str] = field(default_factory=set)  # shards whose every sample was seen

    @classmethod
    def of(
        cls,
        settings: Settings,
        name: str,
        join: str | None,
        shard_format: ShardFormat,
        shards: Sequence[str],
    ) -> "MergeCheck | None":
        """Return the check for a subset or its join, or None if it needs none.

        Parts that the setting `fields` picks are taken to be real.
        """
        subset = settings.subsets[name]
        source = subset.join[join] if join else subset
        if not shard_format.fields_are_files or source.multipart_fields:
            return None
        picks = subset.picks_from(join, settings.for_samples_of(name).fields) or {}
        picked = parts_of(map(shard_format.stored_name, itertools.chain(*picks.values())))
        real = frozenset(pattern_of(part) for part in picked if part)
        return cls(shard_format, list(shards[:2]), real)

    def check_index(self, storage: Storage, url: str, index: Offsets) -> None:
        """Check a shard by the fields in its index, which DALI or any release may have written."""
        if parts := unknown_parts(index.fields, self.real):
            if index.summary.compression:  # then the index has no pages
                self._examine(storage, url, peek_at_fields(self.format, storage, url), parts)
            else:
                self._examine(storage, url, indexed_fields(index), parts)

    def check_sample(self, storage: Storage, url: str, fields: tuple[str, ...]) -> None:
        """Check a shard if the fields of one sample from it give reason for doubt."""
        if parts := doubtful_parts(fields, self.real):
            self._examine(storage, url, peek_at_fields(self.format, storage, url), set(parts))

    def _examine(
        self,
        storage: Storage,
        url: str,
        samples: Generator[tuple[str, Iterable[str]], None, None],
        parts: Set[str],
    ) -> None:
        """Go through a shard until `parts` have proved real, or else to its end."""
        if url in self.passed:
            return
        census = FieldCensus()
        next_look = _ENOUGH_SAMPLES
        with contextlib.closing(samples), contextlib.suppress(DataError):  # reading reports it
            for key, fields in samples:
                census.add(key, fields)
                if census.samples == next_look:
                    next_look *= 2
                    if self._learn(census) and set(map(pattern_of, parts)) <= self.real:
                        return
        if not self._learn(census):
            self._learn_from_another_shard(storage, url)
        if merged := census.merged(self.real):
            key, fields = merged[0]
            files = first_few((f"{key}.{name}" for name in fields), 4)
            raise ConfigError(
                f"the files {files} are all one sample, {printable(key)!r}, because a key ends at "
                "the first dot of a file's name. If they are several samples, repack them with no "
                "dot before the extension. If they are one, set multipart_fields: true on the "
                "subset or join"
            )
        self.passed.add(url)

    def _learn(self, census: FieldCensus) -> bool:
        """Remember the real parts of some samples and return True, unless any looks merged."""
        if census.merged(self.real):
            return False
        self.real |= census.real_patterns()
        return True

    def _learn_from_another_shard(self, storage: Storage, url: str) -> None:
        others = [shard for shard in self.first_shards if shard != url]
        if not others:
            return
        census = FieldCensus()
        files = 0
        samples = peek_at_fields(self.format, storage, others[0])
        with contextlib.closing(samples), contextlib.suppress(DataError):
            for key, fields in samples:
                census.add(key, fields)
                files += len(fields)
                if files >= _ENOUGH_FILES:
                    break
                if census.samples >= _ENOUGH_SAMPLES and not census.merged(self.real):
                    break
        self._learn(census)


def refuse_lost_samples(
    storage: Storage, url: str, index: Offsets, merge_check: MergeCheck | None
) -> None:
    """Raise if an index shows skipped links or merged samples. The caller names the shard."""
    refuse_skipped_links(index.summary.notes, storage.limits)
    if merge_check:
        merge_check.check_index(storage, url, index)


def indexed_fields(index: Offsets) -> Generator[tuple[str, Collection[str]], None, None]:
    """Yield each sample's key and fields from the pages of an index."""
    for first in range(0, index.summary.samples, PAGE):
        keys, widths, members = index.locate(first, min(first + PAGE, index.summary.samples))
        fields = [index.fields[number] for number in members[:, FIELD].tolist()]
        for key, (start, end) in zip(keys, itertools.pairwise(starts_of(widths).tolist())):
            yield key, fields[start:end]
