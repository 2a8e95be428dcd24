"""Finds the shards of a subset, and the sample counts and indexes that already exist for them.

1. `resolving` turns each address under ``shards`` into a list of shards.
2. `splits` keeps those of one split.
3. `known_counts` takes their sample counts from indexes, manifests and sidecars.

Under ``format: folder``, `file_folders` makes the shards instead.
"""

import functools
from collections import Counter

import numpy as np

from shardmix.catalog import shared_index
from shardmix.catalog.finding import (
    folders,
    known_counts,
    patterns,
    split_names,
    splits,
    token_files,
)
from shardmix.catalog.finding.file_folders import listing_file, row_files
from shardmix.catalog.finding.manifest_search import ManifestSearch
from shardmix.catalog.finding.manifests import Manifest
from shardmix.catalog.finding.patterns import ResolvedAddress
from shardmix.catalog.finding.resolving import AddressResolver
from shardmix.catalog.finding.tables import Table
from shardmix.catalog.listing import Listing
from shardmix.config.subset import ShardSettings
from shardmix.errors import ConfigError
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import MEGATRON, format_of, format_set_in
from shardmix.formats.tokens.format import TokenFormat
from shardmix.storage.storage import Storage
from shardmix.util import suffixes, urls
from shardmix.util.caches import SharedCache
from shardmix.util.urls import redact_url

_MAX_CACHED_SHARDS = 2**19
_NO_ORIGIN = -1


class ManifestCache:
    """Holds manifests and table logs, so that subsets which share a folder read them only once."""

    def __init__(self) -> None:
        self.manifests = SharedCache[Manifest | None](_MAX_CACHED_SHARDS, _manifest_size)
        self.tables = SharedCache[Table | None](_MAX_CACHED_SHARDS, _table_size)
        self.of_folders = SharedCache[tuple[str, ...]](_MAX_CACHED_SHARDS, len)


def _manifest_size(manifest: Manifest | None) -> int:
    return 1 + len(manifest.listing.urls) if manifest else 1


def _table_size(table: Table | None) -> int:
    return 1 + len(table.files) if table else 1


class Finder:
    """Finds the shards of one subset or join. Call `shards` first, and then `add_counts`."""

    format: ShardFormat
    """The format of the shards. It is set by `shards`."""

    def __init__(self, settings: ShardSettings, storage: Storage, cache: ManifestCache) -> None:
        self._settings = settings
        self._storage = storage
        self._cache = cache
        self._wanted_format = format_set_in(settings)
        self._search = ManifestSearch(storage, cache.manifests)
        self._resolver = AddressResolver(storage, self._search, cache.tables, self._wanted_format)

    def shards(self) -> Listing:
        """Return the subset's shards. Those that came from a manifest already have their counts."""
        if self._settings.folder:
            return self._shards_of_folder(self._settings.folder)
        addresses = self._resolver.resolve_all(self._settings.shards)
        listing = self._joined(addresses)
        self._storage.expect(listing.urls)
        _refuse_duplicates(listing.urls)

        self.format = self._wanted_format or self._format_of(listing.urls)
        if self._settings.dtype and not self._settings.format:
            token_files.refuse_dtype_for_megatron(self._storage, listing.urls[0])
        if isinstance(self.format, TokenFormat):
            addresses = token_files.only_shards(self._storage, addresses, self.format)
            listing = self._joined(addresses)
        listing = self._keep_one_split(listing, addresses)
        self._refuse_ambiguous_folders(listing, addresses)
        return listing

    def _shards_of_folder(self, folder: str) -> Listing:
        settings = self._settings
        assert self._wanted_format is not None
        self.format = self._wanted_format
        self._storage.expect([f"{folder}/{shared_index.FOLDER}"])
        key = (settings.shards, settings.split, settings.index, repr(settings.storage_options))
        make = functools.partial(row_files.shards_of, self._storage, settings)
        return Listing.of(list(self._cache.of_folders.get(key, make)))

    def _joined(self, addresses: list[ResolvedAddress]) -> Listing:
        listing = Listing.joined([address.listing for address in addresses])
        if not listing.urls:
            raise ConfigError(f"{redact_url(self._settings.shards[0])} lists no shards")
        return listing

    def _format_of(self, shards: list[str]) -> ShardFormat:
        """Return the format of shards whose settings name none."""
        if len(shards) > 1 and urls.name_of(shards[0]).lower().endswith(suffixes.MEDIA):
            raise ConfigError(
                f"{redact_url(shards[0])} is no shard. If each file is a sample, set format: folder"
            )
        named = format_of(shards)
        if token_files.are_megatron(self._storage, shards[0]):
            return MEGATRON
        token_files.refuse_if_taken_for_tar(self._storage, shards[0])
        return named

    def add_counts(self, listing: Listing) -> None:
        """Fill in the sample counts that indexes, manifests and sidecars have for the shards."""
        if folder := self._settings.folder:
            place = listing_file.place_of(folder, self._settings.index)
            names = list(map(row_files.name_in_index, listing.urls))
            known_counts.add_by_names(listing, names, self._search, place)
            return
        if self._settings.index:
            known_counts.add_from_named_index(listing, self._search, self._settings.index)
        # A shared index comes first, because it knows the most about a shard.
        known_counts.add_from_folder_indexes(listing, self._search)
        if listing.is_from_an_index().all():
            return
        if isinstance(self.format, TokenFormat):  # a count alone does not tell a file's tokens
            if self._settings.samples_per_shard:
                raise ConfigError(
                    "token files are counted by their own index, so leave out samples_per_shard"
                )
            listing.rows["count"][~listing.is_from_an_index()] = -1
            return
        known_counts.add_from_manifests(listing, self._search)
        if self.format.sidecars:
            known_counts.add_from_sidecars(listing, self._storage, self.format)

    def _keep_one_split(self, listing: Listing, addresses: list[ResolvedAddress]) -> Listing:
        """Look for manifests that state splits, and drop the shards of all splits but one."""
        # Shards that another tool's manifest listed need no search. Our index knows no splits.
        needs_search = (listing.rows["origin"] == _NO_ORIGIN) | listing.is_from_an_index()
        shard_folders = known_counts.group_by_folder(listing, np.flatnonzero(needs_search).tolist())
        glob_folders = [
            patterns.split_glob(address.text)[0] for address in addresses if address.kind == "glob"
        ]
        self._search.find_above([*shard_folders, *glob_folders])
        return splits.keep_one_split(listing, addresses, self._search.found(), self._settings.split)

    def _refuse_ambiguous_folders(self, listing: Listing, addresses: list[ResolvedAddress]) -> None:
        """Refuse a folder if the user may not mean all of its shards that are in the `listing`."""
        listed_folders = [address for address in addresses if address.kind == "folder"]
        if not listed_folders:
            return
        in_use = set(listing.urls)
        for folder in listed_folders:
            shards = [url for url in folder.shards if url in in_use]
            if not shards:
                continue
            if self.format.follows_hive_layout:
                folders.refuse_underscore_names(folder.text, shards)
            # Several splits are left only under ``split: all``, which asks for every level.
            _, paths = splits.relative_paths(shards)
            if not split_names.examples_if_several_splits(paths):
                folders.refuse_two_levels(folder.text, shards)


def _refuse_duplicates(shards: list[str]) -> None:
    if len(set(shards)) < len(shards):
        [(duplicate, _)] = Counter(shards).most_common(1)
        raise ConfigError(
            f"shard {redact_url(duplicate)} is listed twice. To see it more often, raise a weight "
            "instead"
        )
