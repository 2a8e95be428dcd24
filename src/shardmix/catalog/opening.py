"""Makes a subset's catalog: counts the shards that nothing has counted yet, and decides how they are read."""

import contextlib
import functools
import hashlib
import itertools
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Catalog, describe_source
from shardmix.catalog.finding.finder import Finder, ManifestCache
from shardmix.catalog.indexing import index_cache
from shardmix.catalog.indexing.merge_check import MergeCheck
from shardmix.catalog.listing import Listing, Origin
from shardmix.catalog.measuring import measure_row_groups, measure_samples
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.joins.hidden_fields import refuse_hidden_fields
from shardmix.config.settings import Settings
from shardmix.config.subset import ShardSettings
from shardmix.errors import ConfigError, DataError, errors_at, warn
from shardmix.formats.base import REPEATED, ColumnFormat, ShardFormat, Summary
from shardmix.formats.links import refuse_skipped_links
from shardmix.formats.merging import MERGED
from shardmix.storage.base import Stat, changed
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import starts_of
from shardmix.util.progress import Progress
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url


def open_subset(
    name: str, settings: Settings, storage: Storage, manifests: ManifestCache
) -> Catalog:
    """The catalog of a subset of the config, with its joins."""
    subset, fields = settings.subsets[name], settings.for_samples_of(name).fields
    catalog, *others = open_catalogs(name, settings, storage, manifests)
    refuse_hidden_fields(catalog, settings, storage)
    found = []
    for (join, side), other in zip(subset.join.items(), others):
        is_read = subset.picks_from(join, fields) != {} or joins.goes_by_status(catalog, other)
        found.append(
            replace(joins.resolve(catalog, join, other, side.missing, storage), is_read=is_read)
        )
    return replace(catalog, joins=tuple(found))


def open_catalogs(
    name: str, settings: Settings, storage: Storage, manifests: ManifestCache
) -> Iterator[Catalog]:
    """That of a subset's own shards, and then those of its joins. No keys are matched yet."""
    subset, fields = settings.subsets[name], settings.for_samples_of(name).fields
    for join in (None, *subset.join):
        source = subset.joined(join) if join else subset
        make_check = functools.partial(MergeCheck.of, settings, name, join)
        picks, source_storage = (
            subset.picks_from(join, fields),
            storage.with_options(source.storage_options),
        )
        yield _open_catalog(name, join, source, picks, make_check, source_storage, manifests)


def _open_catalog(
    name: str,
    join: str | None,
    settings: ShardSettings,
    picks: Mapping[str, list[str]] | None,
    make_check: Callable[[ShardFormat, list[str]], MergeCheck | None],
    storage: Storage,
    manifests: ManifestCache,
) -> Catalog:
    """Find the shards and count them. Where damage is tolerated, a damaged shard counts up to it."""
    source = describe_source(name, join)
    with errors_at(source):
        finder = Finder(settings, storage, manifests)
        listing = finder.shards()
        shard_format, loose = finder.format, listing.uncounted()
        finder.add_counts(listing)
        stats = _check_local(listing, loose, storage)
        if settings.samples_per_shard:
            rest = listing.uncounted()
            listing.rows["count"][rest] = settings.samples_per_shard
            listing.rows["origin"][rest] = listing.origin(Origin("samples_per_shard"))
        _check_empty(listing, shard_format, storage)
        summaries = _index(source, listing, shard_format, stats, settings, storage)
        merge_check = make_check(shard_format, listing.urls)
        for number, summary in summaries.items():
            if summary.notes:
                _follow_up_on_notes(
                    listing.urls[number], stats[number], summary, shard_format, merge_check, storage
                )
        if isinstance(shard_format, ColumnFormat):
            wanted = None if picks is None else {settings.key, *itertools.chain(*picks.values())}
            (sample_bytes, groups), compressed = (
                measure_row_groups(listing, shard_format, wanted, storage),
                False,
            )
        else:
            (sample_bytes, compressed), groups = measure_samples(listing, storage), None
        local = np.fromiter(map(urls.is_local, listing.urls), bool, len(listing.urls))
        piped = not local.all() and any(map(urls.is_pipe, listing.urls))
        if settings.access == "seek" and (compressed or piped):
            raise ConfigError(
                f"access: seek needs plain files, but shards here are {'piped' if piped else 'compressed'}"
            )
    counts_only = np.array([origin.offsets is None for origin in listing.origins])[
        listing.rows["origin"]
    ]
    counts_only &= groups is None  # a footer has the offsets of its row groups
    unindexed_bytes = int(listing.rows["count"][counts_only].sum()) * sample_bytes
    # A window touches hundreds of shards, so making their offsets on the way is quick only for small local data.
    quickly_indexed = (
        local[counts_only].all() and unindexed_bytes <= storage.limits.auto_index_bytes
    )
    sequential = (
        settings.access == "sequential"
        if settings.access
        else compressed or piped or not quickly_indexed
    )
    encoded = [url.encode("utf-8", "surrogateescape") for url in listing.urls]
    barred = enumerate(listing.urls if listing.excluded else ())
    return Catalog(
        name=name,
        join=join,
        storage_options=settings.storage_options,
        url_bytes=np.frombuffer(b"".join(encoded), np.uint8),
        url_starts=starts_of(list(map(len, encoded))),
        rows=listing.rows,
        starts=starts_of(listing.rows["count"]),
        origins=listing.origins,
        excluded={
            number: listing.excluded[url] for number, url in barred if url in listing.excluded
        },
        damaged={number: summary.damage for number, summary in summaries.items() if summary.damage},
        format=shard_format,
        key=settings.key,
        sequential=sequential and groups is None,
        seekable=not (compressed or piped),
        unindexed_bytes=unindexed_bytes,
        remote=not local.all(),
        local=bool(local.any()),
        piped=piped,
        sample_bytes=sample_bytes,
        groups=groups,
        names_digest=""
        if piped
        else names_digest(map(urls.name_of, listing.urls)),  # commands have no names
        merge_check=merge_check,
    )


def index_command(settings: ShardSettings) -> str:
    """The command that indexes a subset, to show to the user."""
    first, *more = settings.shards
    needs_config = more or settings.format or urls.is_pipe(first)
    return f"shardmix index {'CONFIG' if needs_config else shlex.quote(redact_url(first))}"


def names_digest(names: Iterable[str]) -> str:
    """A hash of some shards' base names, which stay when data moves."""
    return hashlib.blake2b(
        "/".join(names).encode("utf-8", "surrogateescape"), digest_size=3
    ).hexdigest()


def _check_local(listing: Listing, numbers: list[int], storage: Storage) -> dict[int, Stat]:
    """Local shards are cheap to look at, so a missing or changed one is reported before training starts."""
    stats = {}
    with Progress("Looking at shards", len(numbers)) as progress:
        for number in numbers:
            url, (count, size) = listing.urls[number], listing.rows[["count", "size"]][number]
            if urls.is_local(url) and not (storage.config.tolerant and count >= 0):
                with errors_at(f"shard {redact_url(url)}"):
                    stat = stats[number] = storage.stat(url)
                    if size not in (-1, stat.size):
                        raise changed(f"{size} bytes then, {stat.size} now")
            progress.advance(1)
    return stats


def _check_empty(listing: Listing, shard_format: ShardFormat, storage: Storage) -> None:
    """A shard with a count of 0 is never read, so a wrong count of that kind would not show later."""

    def has_samples(url: str) -> bool:
        with (
            contextlib.suppress(DataError),
            contextlib.closing(shard_format.glance(storage, url)) as found,
        ):
            return any(found)
        return False

    claimed = [
        listing.urls[n]
        for n in np.flatnonzero((listing.rows["count"] == 0) & (listing.rows["mark"] == 0))
    ]
    for url in itertools.compress(
        claimed, in_order(has_samples, claimed, SHARDS_AT_ONCE, "Looking into empty shards")
    ):
        message = f"shard {redact_url(url)}: it holds samples, but its count is 0. Correct the count, or run `shardmix index`"
        storage.config.tolerate(DataError(message))
        warn(f"{message}. They are left out, because of on_error: substitute")


def _index(
    source: str,
    listing: Listing,
    shard_format: ShardFormat,
    stats: dict[int, Stat],
    settings: ShardSettings,
    storage: Storage,
) -> dict[int, Summary]:
    """Index the shards that still have no count, unless that means downloading too much."""
    numbers = listing.uncounted()
    remote = [number for number in numbers if number not in stats]
    pipes = [number for number in remote if urls.is_pipe(listing.urls[number])]

    def stat(number: int) -> Stat:
        with errors_at(f"shard {redact_url(listing.urls[number])}"):
            return storage.stat(listing.urls[number])

    def summaries(numbers: list[int], title: str) -> list[Summary]:
        return index_cache.summaries(
            storage, shard_format, [(listing.urls[n], stats[n]) for n in numbers], title
        )

    total, found = 0, {}
    for number, answer in zip(remote, storage.side_by_side(stat, remote, "Sizing up shards")):
        stats[number] = answer
        total += (
            0 if isinstance(shard_format, ColumnFormat) else max(0, answer.size)
        )  # footers are small
        if (
            pipes and number == pipes[0]
        ):  # a command has no size, so the first one's output stands for all
            [found[number]] = summaries([number], f"Indexing {source}")
            total += found[number].length * len(pipes)
        if total > storage.limits.auto_index_bytes:
            raise ConfigError(
                f"{len(remote)} remote shards have no counts, and they are too large to index on first use "
                f"(limits.auto_index_bytes). Run this once: {index_command(settings)}  (add --out FOLDER and set index "
                "if you cannot write there). Or set samples_per_shard"
            )
    rest = [number for number in numbers if number not in found]
    found.update(zip(rest, summaries(rest, f"Indexing {source}")))
    for number, summary in found.items():
        listing.record(number, summary, Origin("first use", "cache"))
        if summary.damage:
            place = f"{source}, shard {redact_url(listing.urls[number])}"
            used = f"Only its first {summary.samples} samples are used"
            if REPEATED in summary.notes:
                used = f"Repeated files are left out, and {summary.samples} samples are used"
            warn(f"{place}: {summary.damage}. {used}")
    return found


def _follow_up_on_notes(
    url: str,
    stat: Stat,
    summary: Summary,
    shard_format: ShardFormat,
    merge_check: MergeCheck | None,
    storage: Storage,
) -> None:
    """Follow up on what indexing has noted of a shard. It knew neither the settings nor the other shards."""
    with errors_at(f"shard {redact_url(url)}"):
        refuse_skipped_links(summary.notes, storage.limits)
        if merge_check and MERGED in summary.notes:
            index = index_cache.index_of(storage, shard_format, url, stat, up_to_damage=True)
            assert index is not None
            merge_check.check_index(storage, url, index)
