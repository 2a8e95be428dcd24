"""Makes a subset's catalog: finds and counts its shards, and decides how they are read."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from shardmix.catalog.catalog import Catalog, describe_source
from shardmix.catalog.finding import token_files
from shardmix.catalog.finding.finder import Finder, ManifestCache
from shardmix.catalog.indexing.counting import ShardCounter
from shardmix.catalog.indexing.stretch_counts import count_stretches, unit_of_stretches
from shardmix.catalog.listing import Listing
from shardmix.catalog.measuring import measure
from shardmix.catalog.merge_check import MergeCheck
from shardmix.catalog.outlines import OutlineFiles
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.joins.hidden_fields import refuse_hidden_fields
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, errors_at
from shardmix.formats.base import ShardFormat
from shardmix.formats.tokens.format import TokenFormat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Bools, starts_of
from shardmix.util.text import printable


def open_subset(
    name: str, settings: Settings, storage: Storage, manifests: ManifestCache, stretch: int = 0
) -> Catalog:
    """Return the catalog of a subset of the config, with its joins.

    With a `stretch`, token files have stretches of so many tokens for samples, and not documents.
    """
    subset = settings.subsets[name]
    fields = settings.for_samples_of(name).fields
    catalog, *others = open_catalogs(name, settings, storage, manifests, stretch)
    refuse_hidden_fields(catalog, settings, storage)
    found = []
    for (join, side), other in zip(subset.join.items(), others):
        is_read = subset.picks_from(join, fields) != {} or joins.goes_by_status(catalog, other)
        resolved = joins.resolve(catalog, join, other, side.missing, storage)
        found.append(replace(resolved, is_read=is_read))
    return replace(catalog, joins=tuple(found))


def open_catalogs(
    name: str, settings: Settings, storage: Storage, manifests: ManifestCache, stretch: int = 0
) -> Iterator[Catalog]:
    """Yield the catalog of a subset's own shards, and then those of its joins, still unmatched."""
    for join in (None, *settings.subsets[name].join):
        with errors_at(describe_source(name, join)):
            catalog = _open_catalog(name, join, settings, storage, manifests, stretch)
        yield catalog


def _open_catalog(
    name: str,
    join: str | None,
    settings: Settings,
    storage: Storage,
    manifests: ManifestCache,
    stretch: int,
) -> Catalog:
    subset = settings.subsets[name]
    source = subset.joined(join) if join else subset
    storage = storage.with_options(source.storage_options)

    finder = Finder(source, storage, manifests)
    listing = finder.shards()
    shard_format = finder.format
    _check_files(source.files, shard_format)
    not_from_manifests = listing.uncounted()
    finder.add_counts(listing)
    if stretch and isinstance(shard_format, TokenFormat):
        shard_format = count_stretches(listing, shard_format, stretch, storage)
        not_from_manifests = []  # their sizes have just been checked
    else:
        stretch = 0

    merge_check = MergeCheck.of(settings, name, join, shard_format, listing.urls)
    counter = ShardCounter(describe_source(name, join), listing, shard_format, source, storage)
    counter.check_local_shards(not_from_manifests)
    summaries = counter.count_the_rest(merge_check)

    wanted = None
    picks = subset.picks_from(join, settings.for_samples_of(name).fields)
    if isinstance(shard_format, TokenFormat):  # all is read, whatever `fields` calls it
        token_files.refuse_missing_companions(listing)
    elif picks is not None and not stretch:
        wanted = set(itertools.chain(*picks.values(), filter(None, [source.key])))
    outlines = OutlineFiles()
    sample_bytes, decode_unit, is_compressed = measure(
        listing, shard_format, wanted, storage, outlines
    )

    if stretch:
        decode_unit = unit_of_stretches(decode_unit.file_bytes)

    is_local = np.fromiter(map(urls.is_local, listing.urls), bool, len(listing.urls))
    is_piped = not is_local.all() and any(map(urls.is_pipe, listing.urls))
    is_seekable = not (is_compressed or is_piped)
    if source.access == "seek" and not is_seekable:
        kind = "piped" if is_piped else "compressed"
        raise ConfigError(f"access: seek needs plain files, but shards here are {kind}")

    lacks_offsets = _lacks_offsets(listing, shard_format)
    unindexed_bytes = int(listing.rows["count"][lacks_offsets].sum()) * sample_bytes
    # The order must be the same wherever the shards lie, and indexing remote ones on the way would
    # download them all. Reading small local ones that way is faster than a scan.
    is_sequential = not is_seekable or bool(lacks_offsets.any())
    is_small = unindexed_bytes <= storage.limits.auto_index_bytes
    is_indexed_on_the_way = is_seekable and is_small and bool(is_local[lacks_offsets].all())
    if source.access:
        is_sequential = source.access == "sequential"
        is_indexed_on_the_way = False

    encoded_urls = [url.encode("utf-8", "surrogateescape") for url in listing.urls]
    return Catalog(
        name=name,
        join=join,
        storage_options=source.storage_options,
        url_bytes=np.frombuffer(b"".join(encoded_urls), np.uint8),
        url_starts=starts_of(list(map(len, encoded_urls))),
        rows=listing.rows,
        starts=starts_of(listing.rows["count"]),
        origins=listing.origins,
        excluded=listing.excluded_by_shard(),
        damaged={shard: summary.damage for shard, summary in summaries.items() if summary.damage},
        format=shard_format,
        key=source.key,
        sequential=is_sequential and shard_format.needs_offsets,
        is_indexed_on_the_way=is_sequential and is_indexed_on_the_way,
        seekable=is_seekable,
        unindexed_bytes=unindexed_bytes,
        remote=not is_local.all(),
        local=bool(is_local.any()),
        piped=is_piped,
        sample_bytes=sample_bytes,
        decode_unit=decode_unit,
        # Commands have no names.
        names_digest="" if is_piped else names_digest(map(urls.name_of, listing.urls)),
        merge_check=merge_check,
        outlines=outlines,
        stretch_tokens=stretch,
        file_folders=source.file_folders,
        folder=source.folder,
    )


def _check_files(files: Mapping[str, str], shard_format: ShardFormat) -> None:
    """Refuse the setting `files` on shards without rows, or with a local folder that is absent."""
    if files and (shard_format.fields_are_files or isinstance(shard_format, TokenFormat)):
        raise ConfigError(
            f"files is for rows that name their files, and the shards are {shard_format.name}. "
            "Put the names into JSON Lines, Parquet or Arrow, which may be a join"
        )
    for column, folder in files.items():
        path = urls.normal(folder)
        if urls.is_local(path) and not os.path.isdir(path):
            raise ConfigError(f"files.{printable(column)}: there is no folder {printable(path)}")


def _lacks_offsets(listing: Listing, shard_format: ShardFormat) -> Bools:
    """Tell for each shard whether it must be indexed before it can be entered in the middle."""
    has_only_counts = np.array([origin.offsets is None for origin in listing.origins])
    return has_only_counts[listing.rows["origin"]] & shard_format.needs_offsets


def names_digest(names: Iterable[str]) -> str:
    """Hash some shards' base names, which stay the same when the data moves."""
    text = "/".join(names).encode("utf-8", "surrogateescape")
    return hashlib.blake2b(text, digest_size=3).hexdigest()
