"""Resolves each address under ``shards``, which is a shard, a manifest, a folder or a glob."""

import contextlib
import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Iterable

from shardmix.catalog import shared_index
from shardmix.catalog.finding import (
    folders,
    manifests,
    patterns,
    saved_datasets,
    spark_streams,
    tables,
)
from shardmix.catalog.finding.manifest_search import BESIDE_SHARDS, ManifestSearch
from shardmix.catalog.finding.manifests import Manifest, canonical_name, index_origins
from shardmix.catalog.finding.patterns import ResolvedAddress
from shardmix.catalog.finding.tables import TableCache
from shardmix.catalog.listing import Listing
from shardmix.errors import ConfigError, errors_at
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import ARROW, FORMATS, MEGATRON, format_in_name, is_json, is_shard
from shardmix.formats.tokens.names import FLAT_SUFFIXES, MEGATRON_INDEX, megatron_data_of
from shardmix.storage.base import AccessDenied, NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.text import first_few
from shardmix.util.urls import redact_url

_PROBE_BYTES = 512  # read from an HTTP address to learn whether it is a file


class AddressResolver:
    """Resolves the addresses of one subset or join.

    Args:
        storage: Lists the folders and reads the manifests.
        search: Finds the manifests that stand in for a listing.
        table_cache: The table logs that were read before.
        wanted_format: The `format` setting, or None if the names of the files are to decide.
    """

    def __init__(
        self,
        storage: Storage,
        search: ManifestSearch,
        table_cache: TableCache,
        wanted_format: ShardFormat | None,
    ) -> None:
        self._storage = storage
        self._search = search
        self._table_cache = table_cache
        self._wanted_format = wanted_format
        self._has_seen_remote_file = False
        self._has_seen_remote_prefix = False

    def resolve_all(self, entries: Iterable[str]) -> list[ResolvedAddress]:
        """Resolve the entries of ``shards``. Single shards in a row are gathered in one result."""
        resolved: list[ResolvedAddress] = []
        single_shards: list[str] = []
        for entry in entries:
            for address in patterns.expand(entry):
                result = self._resolve(address)
                if isinstance(result, str):
                    single_shards.append(result)
                    continue
                if single_shards:
                    resolved.append(ResolvedAddress.of_single_shards(single_shards))
                resolved.append(result)
                single_shards = []
        if single_shards:
            resolved.append(ResolvedAddress.of_single_shards(single_shards))
        return [address for address in resolved if address.shards]

    def _resolve(self, address: str) -> ResolvedAddress | str:
        """Return the shards that an address leads to, or its URL if it is itself a shard."""
        is_pipe = urls.is_pipe(address)
        url = address if is_pipe else address.rstrip("/")
        if patterns.is_glob(url):
            return self._resolve_glob(url)

        ends_in_slash = url != address
        has_manifest_suffix = not is_pipe and urls.name_of(url).lower().endswith(manifests.SUFFIXES)
        is_remote_manifest = has_manifest_suffix and not urls.is_local(url)
        looks_like_folder = patterns.looks_like_folder(url) and not is_remote_manifest
        if looks_like_folder and not ends_in_slash and not urls.is_local(url):
            return self._resolve_remote_folder_or_prefix(url)
        if ends_in_slash or looks_like_folder or self._is_folder_named_like_file(url):
            return self._resolve_folder(url)

        if has_manifest_suffix and not self._is_json_lines(url):
            return self._resolve_manifest(url)
        return url + MEGATRON_INDEX if self._is_local_prefix(url) else url

    def _is_local_prefix(self, url: str) -> bool:
        """Return whether a path is Megatron's prefix: its files' name without their suffix."""
        if self._wanted_format not in (None, MEGATRON) or not urls.is_local(url) or is_shard(url):
            return False
        return not os.path.exists(url) and os.path.exists(url + MEGATRON_INDEX)

    def _resolve_remote_folder_or_prefix(self, url: str) -> ResolvedAddress | str:
        """Resolve an address without a known suffix, which may also be Megatron's prefix.

        Once one address is a prefix, the rest are taken for prefixes, which saves their requests.
        """
        if self._has_seen_remote_prefix:
            return url + MEGATRON_INDEX
        try:
            return self._resolve_folder(url)
        except ConfigError:
            may_be_prefix = self._wanted_format in (None, MEGATRON) and urls.folder_of(url)
            if not (may_be_prefix and self._storage.find(url + MEGATRON_INDEX, _PROBE_BYTES)):
                raise
        self._has_seen_remote_prefix = True
        return url + MEGATRON_INDEX

    def _is_json_lines(self, url: str) -> bool:
        """Return whether ``format: jsonl`` makes this .json file a shard and not a manifest."""
        is_our_index = url.endswith(shared_index.AT_FOLDER)
        return self._wanted_format is FORMATS["jsonl"] and is_json(url) and not is_our_index

    def _is_folder_named_like_file(self, url: str) -> bool:
        """Return whether an address in a bucket is a folder, such as Spark's ``out.parquet``.

        Finding out costs a request, so once one address is a file, the rest are taken for files.
        """
        if self._has_seen_remote_file:
            return False
        if urls.is_local(url) or urls.is_http(url) or not urls.folder_of(url):
            return False
        # A missing or forbidden shard is reported later, when it is read.
        with contextlib.suppress(AccessDenied, NotFound), errors_at(f"shard {redact_url(url)}"):
            if not self._is_remote_file(url) and self._storage.glob(f"{url}/**/*"):
                return True
        self._has_seen_remote_file = True
        return False

    def _is_remote_file(self, url: str) -> bool:
        if urls.is_local(url):
            return False
        try:
            self._storage.stat(url)
        except NotFound:
            return False
        return True

    def _resolve_manifest(self, url: str) -> ResolvedAddress | str:
        manifest = self._search.load_named(url)
        if manifest is None:
            return url
        if manifest.splits or index_origins(manifest.listing):
            listing = self._filter_index(manifest.listing, url, self._wanted_format)
            return ResolvedAddress(url, "manifest", listing)
        return ResolvedAddress(url, "list", manifest.listing)

    def _resolve_folder(self, folder: str) -> ResolvedAddress | str:
        """Return the shards in a folder, or its URL if it turns out to be a shard."""
        root_manifests = self._search.find_in([folder], manifests.AT_DATASET_ROOT)
        if root_manifests and self._wanted_format in (None, FORMATS["tar"]):
            shards = list(root_manifests[0].listing.urls)
            return ResolvedAddress(folder, "manifest", Listing.of(shards))
        if urls.is_http(folder):
            return self._resolve_http_folder(folder)

        all_files = self._storage.glob(f"{patterns.escape_folder(folder)}/**/*")
        files = folders.without_leftovers(all_files, folder)
        shards = folders.shards_among(self._storage, files, self._wanted_format, folder)
        if not shards:
            if self._is_remote_file(folder):
                return folder
            raise self._no_shards_error(folder, files)

        if self._are_arrow(shards):
            if saved := self._resolve_saved_dataset(folder):
                return saved
            shards = saved_datasets.without_cache_files(
                self._storage, shards, files, lambda _: True
            )
        current = self._current_table_files(folder, shards, all_files)
        if current:
            return ResolvedAddress(folder, "table", Listing.of(current))
        committed = spark_streams.committed_files(self._storage, self._table_cache, shards)
        return ResolvedAddress(folder, "folder", Listing.of(committed))

    def _are_arrow(self, shards: list[str]) -> bool:
        return bool(shards) and (self._wanted_format or format_in_name(shards[0])) is ARROW

    def _resolve_saved_dataset(self, folder: str) -> ResolvedAddress | str | None:
        """Return the shards of a folder that Hugging Face's datasets saved, if it is one."""
        if self._wanted_format not in (None, ARROW):
            return None
        manifest_url = saved_datasets.find_manifest(self._storage, folder)
        return self._resolve_manifest(manifest_url) if manifest_url else None

    def _no_shards_error(self, folder: str, files: list[str]) -> ConfigError:
        message = f"the folder {redact_url(folder)} holds no shards"
        suffixes = {posixpath.splitext(url)[1] for url in files} - {""}
        if suffixes:
            wanted = self._wanted_format
            expected = wanted.name if wanted else "tar, Parquet, Arrow or JSON Lines"
            message += f" of {expected}. Its files end in {first_few(sorted(suffixes))}"
            if not wanted and suffixes.intersection(FLAT_SUFFIXES):
                message += ". If those hold token ids, set format: tokens"
            if not wanted and ".json" in suffixes:
                message += ". If a .json file is an array of samples, name it in shards"
            if not wanted:
                message += ". If each file is a sample, set format: folder"
        return ConfigError(message)

    def _resolve_http_folder(self, folder: str) -> ResolvedAddress | str:
        manifest = self._http_folder_manifest(folder)
        if manifest is None:
            head = self._storage.find(folder, _PROBE_BYTES)
            may_be_folder = not head or head.lstrip().startswith(b"<")  # a server's own listing
            if may_be_folder and (saved := self._resolve_saved_dataset(folder)):
                return saved
            if head:
                return folder
            raise _cannot_list_error(folder)
        if self._are_arrow(manifest.listing.urls) and (
            saved := self._resolve_saved_dataset(folder)
        ):
            return saved
        self._search.find_above([folder])
        listing = self._filter_index(manifest.listing, folder, self._wanted_format)
        return ResolvedAddress(folder, "manifest", listing)

    def _http_folder_manifest(self, folder: str) -> Manifest | None:
        """Return the index or manifest that lists a folder, which HTTP itself cannot do."""
        found = self._search.find_in([folder], (shared_index.AT_FOLDER, *BESIDE_SHARDS))
        return found[0] if found else None

    def _resolve_glob(self, pattern: str) -> ResolvedAddress:
        """Return the shards that a glob matches.

        A glob that ends in ``*`` also matches sidecars and other files, and those are left out.
        """
        match = self._match_in_http_folder if urls.is_http(pattern) else self._match_files
        listing = match(pattern)
        may_match_prefixes = self._wanted_format in (None, MEGATRON) and not is_shard(pattern)
        if not listing.urls and may_match_prefixes:
            listing = match(pattern + MEGATRON_INDEX)
        if not listing.urls:
            raise ConfigError(
                f"the pattern {redact_url(pattern)} matches nothing. If it is meant for folders, "
                "end it with /**/*"
            )
        return ResolvedAddress(pattern, "glob", listing)

    def _match_in_http_folder(self, pattern: str) -> Listing:
        folder = urls.folder_of(pattern)
        manifest = self._http_folder_manifest(folder)
        if manifest is None:
            raise _cannot_list_error(folder)
        # An index lists Megatron's shards by their data files.
        regex = re.compile(fnmatch.translate(canonical_name(megatron_data_of(pattern))))
        matches = manifest.listing.only([bool(regex.match(name)) for name in manifest.names])
        wanted_format = self._wanted_format if pattern.endswith("*") else None
        return self._filter_index(matches, pattern, wanted_format)

    def _match_files(self, pattern: str) -> Listing:
        folder, rest = patterns.split_glob(pattern)
        files = matched = folders.matched_files(self._storage, folder, rest)
        if pattern.endswith("*"):
            shards = folders.shards_among(self._storage, files, self._wanted_format, pattern)
            files = shards or files
        if self._are_arrow(files):
            is_wanted = functools.partial(_matches_glob, folder, rest)
            files = saved_datasets.without_cache_files(self._storage, files, matched, is_wanted)
        if current := self._current_table_files(folder, files):
            return Listing.of(current)
        return Listing.of(spark_streams.committed_files(self._storage, self._table_cache, files))

    def _filter_index(
        self, listing: Listing, address: str, wanted_format: ShardFormat | None
    ) -> Listing:
        """Keep those entries of a shared index that listing their folder would have found.

        An index covers a whole folder, such as its tars and the Parquet files that are joined to
        them. The listing of any other manifest is returned as it is.
        """
        if not listing.urls or not index_origins(listing):
            return listing
        folder = folders.common_folder(listing.urls)
        entries = folders.without_leftovers(listing.urls, folder)
        shards = folders.shards_among_index_entries(self._storage, entries, wanted_format, address)
        kept = set(self._current_table_files(folder, shards) or shards)
        return listing.only([url in kept for url in listing.urls])

    def _current_table_files(
        self, folder: str, shards: list[str], all_files: list[str] | None = None
    ) -> list[str] | None:
        """Return what `tables.current_files` does, or None if the shards are not Parquet."""
        if not shards:
            return None
        shard_format = self._wanted_format or format_in_name(shards[0])
        if shard_format is not FORMATS["parquet"]:
            return None
        return tables.current_files(self._storage, self._table_cache, folder, shards, all_files)


def _matches_glob(folder: str, pattern: str, url: str) -> bool:
    """Return whether a `pattern` matches a URL below `folder`, be there such a file or not."""
    from fsspec.utils import glob_translate

    return bool(re.match(glob_translate(pattern), url[len(folder) + 1 :]))


def _cannot_list_error(folder: str) -> ConfigError:
    return ConfigError(
        f"HTTP cannot list {redact_url(folder)}, and no index was found there. Name the shards "
        "with braces, such as shard-{000..099}.tar, or name a manifest"
    )
