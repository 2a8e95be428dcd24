"""Makes a subset's catalog: counts the shards that nothing has counted yet, and decides how they are read."""

import contextlib
import hashlib
import itertools
import shlex
from collections.abc import Iterable

import numpy as np

from shardmix.catalog import index_cache
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.finder import Finder, ManifestCache
from shardmix.catalog.listing import Listing, Origin
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError, DataError, errors_at, warn
from shardmix.formats import compression
from shardmix.formats.base import REPEATED, Summary
from shardmix.formats.registry import format_of, warn_of_losses
from shardmix.storage.base import NotFound, Stat, changed
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import starts_of
from shardmix.util.progress import Progress
from shardmix.util.text import printable
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url

USUAL_SAMPLE_BYTES = 2**17  # assumed where nothing tells
USUAL_PACKING = 3  # how much a compressed shard is assumed to grow, where no index tells


def open_catalog(name: str, settings: SubsetSettings, storage: Storage, manifests: ManifestCache) -> Catalog:
    """Find the shards and count them. Where damage is tolerated, a damaged shard counts up to it."""
    with errors_at(f"subset {printable(name)!r}"):
        finder = Finder(settings, storage, manifests)
        listing = finder.shards()
        loose = listing.uncounted()
        finder.add_counts(listing)
        stats = _check_local(listing, loose, storage)
        if settings.samples_per_shard:
            rest = listing.uncounted()
            listing.rows["count"][rest] = settings.samples_per_shard
            listing.rows["origin"][rest] = listing.origin(Origin("samples_per_shard"))
        _check_empty(listing, storage)
        damaged = _index(name, listing, stats, settings, storage)
        sample_bytes, compressed = _measure(listing, storage)
        local = np.fromiter(map(urls.is_local, listing.urls), bool, len(listing.urls))
        piped = not local.all() and any(map(urls.is_pipe, listing.urls))
        if settings.access == "seek" and (compressed or piped):
            raise ConfigError(
                f"access: seek needs plain files, but shards here are {'piped' if piped else 'compressed'}"
            )
    counts_only = np.array([origin.offsets is None for origin in listing.origins])[listing.rows["origin"]]
    unindexed_bytes = int(listing.rows["count"][counts_only].sum()) * sample_bytes
    # A window touches hundreds of shards, so making their offsets on the way is quick only for small local data.
    quickly_indexed = local[counts_only].all() and unindexed_bytes <= storage.limits.auto_index_bytes
    sequential = settings.access == "sequential" if settings.access else compressed or piped or not quickly_indexed
    encoded = [url.encode("utf-8", "surrogateescape") for url in listing.urls]
    barred = enumerate(listing.urls if listing.excluded else ())
    return Catalog(
        name=name,
        storage_options=settings.storage_options,
        url_bytes=np.frombuffer(b"".join(encoded), np.uint8),
        url_starts=starts_of(list(map(len, encoded))),
        rows=listing.rows,
        starts=starts_of(listing.rows["count"]),
        origins=listing.origins,
        excluded={number: listing.excluded[url] for number, url in barred if url in listing.excluded},
        damaged=damaged,
        format=format_of(listing.urls[0]),
        sequential=sequential,
        seekable=not (compressed or piped),
        unindexed_bytes=unindexed_bytes,
        remote=not local.all(),
        local=bool(local.any()),
        piped=piped,
        sample_bytes=sample_bytes,
        names_digest="" if piped else names_digest(map(urls.name_of, listing.urls)),  # commands have no names
    )


def index_command(settings: SubsetSettings) -> str:
    """The command that indexes a subset, to show to the user."""
    first, *more = settings.shards
    return f"shardmix index {'CONFIG' if more or urls.is_pipe(first) else shlex.quote(redact_url(first))}"


def names_digest(names: Iterable[str]) -> str:
    """A hash of some shards' base names, which stay when data moves."""
    return hashlib.blake2b("/".join(names).encode("utf-8", "surrogateescape"), digest_size=3).hexdigest()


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


def _check_empty(listing: Listing, storage: Storage) -> None:
    """A shard with a count of 0 is never read, so a wrong count of that kind would not show later."""

    def has_samples(url: str) -> bool:
        with (
            contextlib.suppress(DataError),
            contextlib.closing(format_of(url).scan(storage, url, values=False, piece=2**16)) as found,
        ):
            return any(found)
        return False

    claimed = [listing.urls[n] for n in np.flatnonzero((listing.rows["count"] == 0) & (listing.rows["mark"] == 0))]
    for url in itertools.compress(claimed, in_order(has_samples, claimed, 16, "Looking into empty shards")):
        message = (
            f"shard {redact_url(url)}: it holds samples, but its count is 0. Correct the count, or run `shardmix index`"
        )
        storage.config.tolerate(DataError(message))
        warn(message)


def _index(
    name: str, listing: Listing, stats: dict[int, Stat], settings: SubsetSettings, storage: Storage
) -> dict[int, str]:
    """Index the shards that still have no count, unless that means downloading too much."""
    numbers = listing.uncounted()
    remote = [number for number in numbers if number not in stats]
    pipes = [number for number in remote if urls.is_pipe(listing.urls[number])]

    def stat(number: int) -> Stat:
        with errors_at(f"shard {redact_url(listing.urls[number])}"):
            return storage.stat(listing.urls[number])

    def summaries(numbers: list[int], title: str) -> list[Summary]:
        return index_cache.summaries(storage, [(listing.urls[n], stats[n]) for n in numbers], title)

    total, found = 0, {}
    for number, answer in zip(remote, storage.side_by_side(stat, remote, "Sizing up shards")):
        stats[number] = answer
        total += max(0, answer.size)
        if pipes and number == pipes[0]:  # a command has no size, so the first one's output stands for all
            [found[number]] = summaries([number], f"Indexing {printable(name)}")
            total += found[number].length * len(pipes)
        if total > storage.limits.auto_index_bytes:
            raise ConfigError(
                f"{len(remote)} remote shards have no counts, and they are too large to index on first use "
                f"(limits.auto_index_bytes). Run this once: {index_command(settings)}  (add --out FOLDER and set index "
                "if you cannot write there). Or set samples_per_shard"
            )
    rest = [number for number in numbers if number not in found]
    found.update(zip(rest, summaries(rest, f"Indexing {printable(name)}")))
    for number, summary in found.items():
        listing.record(number, summary, Origin("first use", "cache"))
        if summary.damage:
            place = f"subset {printable(name)!r}, shard {redact_url(listing.urls[number])}"
            used = f"Only its first {summary.samples} samples are used"
            if REPEATED in summary.notes:
                used = f"Repeated files are left out, and {summary.samples} samples are used"
            warn(f"{place}: {summary.damage}. {used}")
    warn_of_losses({listing.urls[number]: summary for number, summary in found.items()})
    return {number: summary.damage for number, summary in found.items() if summary.damage}


def _measure(listing: Listing, storage: Storage) -> tuple[int, bool]:
    """The bytes that a sample takes in an uncompressed shard, and whether any shard is compressed.

    Where no index tells, the first shard stands for all.
    """
    rows = listing.rows
    first = int(np.argmax(rows["count"] > 0))
    url = listing.urls[first]
    unknown = itertools.compress(listing.urls, (rows["compressed"] < 0).tolist())
    named = any(urls.unsigned(u).endswith(compression.SUFFIXES) for u in unknown)
    compressed, size = bool((rows["compressed"] > 0).any()) or named, -1
    if rows["compressed"][first] < 0 and not urls.is_pipe(url):
        try:
            with errors_at(f"shard {redact_url(url)}"):
                size = storage.stat(url).size
            compressed |= bool(compression.compression_of(storage.read(url, compression.HEAD_BYTES)))
        except NotFound:  # a plan can be made from manifests alone, and reading will report the shard
            pass
    known = rows["length"] >= 0
    if known[first]:
        length, count = int(rows["length"][known].sum()), int(rows["count"][known].sum())
    elif size >= 0:
        length, count = size * (USUAL_PACKING if compressed else 1), int(rows["count"][first])
    else:
        length, count = USUAL_SAMPLE_BYTES, 1
    return max(512, length // max(count, 1)), compressed
