"""Counts the shards that no index, manifest or sidecar has a count for, as a mix is built."""

import itertools
import shlex

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.catalog.indexing import index_cache
from shardmix.catalog.listing import Listing, Origin
from shardmix.catalog.merge_check import MergeCheck
from shardmix.catalog.shard_start import first_of, peek_at_fields
from shardmix.config.subset import ShardSettings
from shardmix.errors import ConfigError, DataError, errors_at, warn
from shardmix.formats.base import REPEATED, ShardFormat, Summary
from shardmix.formats.links import refuse_skipped_links
from shardmix.formats.merging import MERGED
from shardmix.storage.base import Stat, check_size
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.progress import Progress
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url


class ShardCounter:
    """Completes the `listing` of one subset or join, which messages call `source`."""

    def __init__(
        self,
        source: str,
        listing: Listing,
        shard_format: ShardFormat,
        settings: ShardSettings,
        storage: Storage,
    ) -> None:
        self._source = source
        self._listing = listing
        self._format = shard_format
        self._settings = settings
        self._storage = storage
        self._stats: dict[int, Stat] = {}

    def check_local_shards(self, shards: list[int]) -> None:
        """Report a missing or changed local shard before training starts, since that is cheap."""
        is_tolerant = self._storage.config.tolerant
        counts, sizes = self._listing.rows["count"], self._listing.rows["size"]
        local = [shard for shard in shards if urls.is_local(self._listing.urls[shard])]
        with Progress("Looking at shards", len(local)) as progress:
            for shard in local:
                if not (is_tolerant and counts[shard] >= 0):
                    self._stats[shard] = self._stat(shard, expected_size=sizes[shard])
                progress.advance(1)

    def count_the_rest(self, merge_check: MergeCheck | None) -> dict[int, Summary]:
        """Give every shard a count, and return the summaries of those that were indexed for it.

        Where corruption is tolerated, a corrupt shard is counted up to the fault.
        """
        listing = self._listing
        if self._settings.samples_per_shard:
            uncounted = listing.uncounted()
            listing.rows["count"][uncounted] = self._settings.samples_per_shard
            listing.rows["origin"][uncounted] = listing.origin(Origin("samples_per_shard"))
        self._check_empty_shards()

        uncounted = listing.uncounted()
        if not uncounted:
            return {}
        summaries = self._index(uncounted)
        listing.record(summaries, Origin("first use", "cache"))
        for shard, summary in summaries.items():
            if summary.damage:
                self._warn_of_corruption(shard, summary)
        for shard, summary in summaries.items():
            if summary.notes:
                self._follow_up_on_notes(shard, summary, merge_check)
        return summaries

    def _describe(self, shard: int) -> str:
        return f"shard {redact_url(self._listing.urls[shard])}"

    def _stat(self, shard: int, expected_size: int = -1) -> Stat:
        with errors_at(self._describe(shard)):
            stat = self._format.stat(self._storage, self._listing.urls[shard])
            check_size(expected_size, stat.size)
        return stat

    def _check_empty_shards(self) -> None:
        """Look into the shards that are said to be empty, since reading never will."""
        rows = self._listing.rows
        shards = np.flatnonzero((rows["count"] == 0) & (rows["mark"] == 0)).tolist()
        filled = in_order(self._has_samples, shards, SHARDS_AT_ONCE, "Looking into empty shards")
        for shard in itertools.compress(shards, filled):
            message = (
                f"{self._describe(shard)}: it holds samples, but its count is 0. Correct the "
                "count, or run `shardmix index`"
            )
            self._storage.config.tolerate(DataError(message))
            warn(f"{message}. They are left out, because of on_error: substitute")

    def _has_samples(self, shard: int) -> bool:
        samples = peek_at_fields(self._format, self._storage, self._listing.urls[shard])
        return first_of(samples) is not None

    def _index(self, shards: list[int]) -> dict[int, Summary]:
        """Index some shards, unless that means downloading too much."""
        remote = [shard for shard in shards if shard not in self._stats]
        pipes = [shard for shard in remote if urls.is_pipe(self._listing.urls[shard])]
        stats = self._storage.side_by_side(self._stat, remote, "Sizing up shards")
        summaries: dict[int, Summary] = {}
        download_bytes = 0.0
        share = None  # of a shard's size. The first stands for all
        for shard, stat in zip(remote, stats):
            self._stats[shard] = stat
            if share is None:
                with errors_at(self._describe(shard)):
                    url = self._listing.urls[shard]
                    share = self._format.counted_share(self._storage, url, stat)
            download_bytes += max(0, stat.size) * share
            if pipes and shard == pipes[0]:  # a command has no size, so this one stands for all
                summaries |= self._summaries([shard])
                download_bytes += summaries[shard].length * len(pipes)
            if download_bytes > self._storage.limits.auto_index_bytes:
                other_cure = ". Or set samples_per_shard" if self._format.needs_offsets else ""
                raise ConfigError(
                    f"{len(remote)} remote shards have no counts, and they are too large to index "
                    "on first use (limits.auto_index_bytes). Run this once: "
                    f"{index_command(self._settings)}  (add --out FOLDER and set index if you "
                    f"cannot write there){other_cure}"
                )
        return summaries | self._summaries([shard for shard in shards if shard not in summaries])

    def _summaries(self, shards: list[int]) -> dict[int, Summary]:
        files = [(self._listing.urls[shard], self._stats[shard]) for shard in shards]
        title = f"Indexing {self._source}"
        return dict(zip(shards, index_cache.summaries(self._storage, self._format, files, title)))

    def _warn_of_corruption(self, shard: int, summary: Summary) -> None:
        if REPEATED in summary.notes:
            outcome = f"Repeated files are left out, and {summary.samples} samples are used"
        else:
            outcome = f"Only its first {summary.samples} samples are used"
        warn(f"{self._source}, {self._describe(shard)}: {summary.damage}. {outcome}")

    def _follow_up_on_notes(
        self, shard: int, summary: Summary, merge_check: MergeCheck | None
    ) -> None:
        """Judge what indexing has noted. It knew neither the settings nor the other shards."""
        url = self._listing.urls[shard]
        with errors_at(self._describe(shard)):
            refuse_skipped_links(summary.notes, self._storage.limits)
            if merge_check and MERGED in summary.notes:
                index = index_cache.index_of(
                    self._storage, self._format, url, self._stats[shard], up_to_damage=True
                )
                assert index is not None
                merge_check.check_index(self._storage, url, index)


def index_command(settings: ShardSettings) -> str:
    """Return the command that indexes a subset, to show to the user."""
    first, *more = settings.shards
    needs_config = more or settings.format or settings.dtype or urls.is_pipe(first)
    return f"shardmix index {'CONFIG' if needs_config else shlex.quote(redact_url(first))}"
