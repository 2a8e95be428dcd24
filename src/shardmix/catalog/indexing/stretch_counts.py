"""Counts the stretches of a subset's token files from their sizes, for `pack.fit: cut`."""

import functools

import numpy as np

from shardmix.catalog.catalog import DecodeUnit
from shardmix.catalog.listing import Listing, Origin
from shardmix.config.settings import Settings
from shardmix.errors import DataError, errors_at
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.format import TokenFormat
from shardmix.formats.tokens.stretches import StretchFormat, Traits
from shardmix.formats.tokens.summaries import TOKEN_BYTES, tokens_in
from shardmix.storage.base import check_size
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import ceil_div
from shardmix.util.urls import redact_url

_SECTION_BYTES = 2**22  # Each read takes a search in the index, so it should have a whole block.

# Subsets that are read alike share a format, so that their small blocks are buffered together.
_stretch_format = functools.lru_cache(2**8)(StretchFormat)


def stretch_tokens_for(settings: Settings, name: str) -> int:
    """Return the length of a subset's rows, if token files would give them by their sizes alone.

    Return 0 if anything has to see the subset's single documents.
    """
    pack = settings.token_pack_of(name)
    if pack is None or pack.fit != "cut" or pack.too_long != "split":
        return 0
    subset = settings.subsets[name]
    holdout = settings.holdout_of(name)
    selects = subset.where or subset.split_by or subset.expand or (holdout and holdout.by)
    adds_fields = subset.join or subset.values or subset.key
    is_changed = settings.for_samples_of(name).transform or settings.decodes_fields(name)
    return 0 if selects or adds_fields or is_changed else pack.length


def count_stretches(
    listing: Listing, files: TokenFormat, length: int, storage: Storage
) -> StretchFormat:
    """Give each shard its number of stretches, and return the format that has them as samples.

    The first file's header stands for all, and each file is compared with it once it is read. A
    file that an index has counted keeps that number of tokens.
    """
    rows = listing.rows
    _add_sizes(listing, storage)
    first = _first_file(listing, files, storage)
    shard_format = _stretch_format(files, length, Traits.of(first))

    by_size = ~listing.is_from_an_index()
    tokens = (rows["size"][by_size] - first.header_bytes).clip(0) // first.dtype.itemsize
    rows["length"][by_size] = tokens * TOKEN_BYTES
    rows["origin"][by_size] = listing.origin(Origin("its size"))
    rows["count"] = ceil_div(tokens_in(rows), length)
    rows["group_rows"] = -1
    # Reading never opens an empty file, and might take days to come to one that ends mid-token.
    ends_mid_token = (rows["size"] - first.header_bytes) % first.dtype.itemsize > 0
    may_be_cut_off = (rows["count"] == 0) | ends_mid_token
    for shard in np.flatnonzero(by_size & may_be_cut_off).tolist():
        _open_if_whole(listing.urls[shard], files, storage)
    return shard_format


def unit_of_stretches(file_bytes: float) -> DecodeUnit:
    """Return the unit of stretches that take so many bytes each. Any of them can be read alone."""
    least_samples = max(1, int(_SECTION_BYTES / max(1, file_bytes)))
    return DecodeUnit(samples=0, least_samples=least_samples, file_bytes=file_bytes, growth=1)


def _add_sizes(listing: Listing, storage: Storage) -> None:
    """Ask for the sizes that are not known, and check those of local files, which is cheap."""
    sizes = listing.rows["size"]
    is_tolerant = storage.config.tolerant

    def size_of(shard: int) -> int:
        with errors_at(f"shard {redact_url(listing.urls[shard])}"):
            size = storage.stat(listing.urls[shard]).size
            check_size(int(sizes[shard]), size)
        return size

    is_local = np.fromiter(map(urls.is_local, listing.urls), bool, len(sizes))
    local = np.flatnonzero(is_local & ((sizes < 0) | (not is_tolerant))).tolist()
    remote = np.flatnonzero(~is_local & (sizes < 0)).tolist()
    sizes[local] = list(map(size_of, local))
    sizes[remote] = list(storage.side_by_side(size_of, remote, "Sizing up shards"))


def _first_file(listing: Listing, files: TokenFormat, storage: Storage) -> TokenFile:
    """Open the first file that has tokens, or else the last one."""
    *earlier, last = listing.urls
    for url in earlier:
        file = _open_if_whole(url, files, storage)
        if file and file.tokens:
            return file
    with errors_at(f"shard {redact_url(last)}"):
        return files.open_file(storage, last)


def _open_if_whole(url: str, files: TokenFormat, storage: Storage) -> TokenFile | None:
    """Open a file. A corrupt one gives None if `on_error` reads past it."""
    try:
        with errors_at(f"shard {redact_url(url)}"):
            return files.open_file(storage, url)
    except DataError as error:
        storage.config.tolerate(error)
        return None
