"""Decides which of a subset's files are shards of tokens, and which only belong to those."""

import itertools
from collections.abc import Sequence

import numpy as np

from shardmix.catalog.finding.patterns import ResolvedAddress
from shardmix.catalog.listing import Listing
from shardmix.errors import ConfigError, DataError
from shardmix.formats import compression
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import MEGATRON
from shardmix.formats.signatures import another_format
from shardmix.formats.tokens import megatron, names, summaries
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.npy import is_npy
from shardmix.util.text import first_few
from shardmix.util.urls import redact_url

_SNIFFED_BYTES = 2**12


def candidates_among(files: Sequence[str], shard_format: ShardFormat, address: str) -> list[str]:
    """Return the files of a folder or a glob that have a token format's suffixes."""
    found = [url for url in files if urls.name_of(url).endswith(shard_format.suffixes)]
    found = list(itertools.filterfalse(names.is_companion, found))
    suffixes = {"." + urls.name_of(url).rpartition(".")[2] for url in found}
    if shard_format is not MEGATRON and len(suffixes) > 1:
        raise ConfigError(
            f"{redact_url(address)} has files that end in {first_few(sorted(suffixes))}. Name "
            f"those with the tokens by a pattern, such as *{min(suffixes)}"
        )
    return found


def megatron_files_among(files: Sequence[str]) -> list[str]:
    """Return the files with Megatron's suffixes, if any two of them are a pair."""
    found = [url for url in files if urls.name_of(url).endswith(MEGATRON.suffixes)]
    has_pair = len(set(map(names.megatron_data_of, found))) < len(found)
    return found if has_pair else []


def are_megatron(storage: Storage, first: str) -> bool:
    """Tell whether a subset without a `format` is Megatron's, by its first file.

    A tar may be called ``.bin`` too, and have an ``.idx`` of another kind beside it.
    """
    name = "" if urls.is_pipe(first) else urls.name_of(first)
    if name.endswith(names.MEGATRON_INDEX):
        return True
    if name.endswith(names.MEGATRON_DATA) and names.can_have_companions(first):
        head = storage.find(names.megatron_index_of(first), compression.HEAD_BYTES)
        return head is not None and head.startswith(megatron.MAGICS)
    return False


def refuse_dtype_for_megatron(storage: Storage, first: str) -> None:
    """Keep `dtype` alone from making a bare file of Megatron's, which would lose its documents."""
    if are_megatron(storage, first):
        raise ConfigError(
            f"{redact_url(first)} is Megatron's, whose index has its type and its documents, so "
            "leave out dtype. To read the .bin without its documents, set format: tokens too"
        )


def refuse_if_taken_for_tar(storage: Storage, first: str) -> None:
    """Say what a remote file with a token file's suffix is, before its size is held against it."""
    is_remote = not (urls.is_local(first) or urls.is_pipe(first))
    if not (is_remote and urls.name_of(first).endswith(names.FLAT_SUFFIXES)):
        return
    head = storage.find(first, compression.HEAD_BYTES) or b""
    if not compression.compression_of(head) and (problem := another_format(head, "tar")):
        raise DataError(f"shard {redact_url(first)}: {problem}")


def only_shards(
    storage: Storage, addresses: list[ResolvedAddress], shard_format: ShardFormat
) -> list[ResolvedAddress]:
    """Leave one file for each shard, where a pattern or a list also has its companions."""
    if shard_format is MEGATRON:
        return _by_data_files(addresses)
    files = [url for address in addresses for url in address.shards]
    masks = set(filter(names.is_named_as_a_mask, files))
    unclear = [url for url in files if url not in masks and names.mentions_a_mask(url)]
    are_masks = storage.side_by_side(
        lambda url: _holds_a_mask(storage, url), unclear, "Looking at masks"
    )
    masks.update(itertools.compress(unclear, are_masks))
    _refuse_masks_without_ids(masks, files)
    kept = []
    for address in addresses:
        is_shard = [not (url in masks or names.is_companion(url)) for url in address.shards]
        if any(is_shard):
            kept.append(address._replace(listing=address.listing.only(is_shard)))
    return kept


def _by_data_files(addresses: list[ResolvedAddress]) -> list[ResolvedAddress]:
    """Put each index's data file in its place, unless that is listed too."""
    listed = {url for address in addresses for url in address.shards}
    kept = []
    for address in addresses:
        pairs = [(url, names.megatron_data_of(url)) for url in address.shards]
        listing = address.listing.only([url == data or data not in listed for url, data in pairs])
        listing.urls = list(map(names.megatron_data_of, listing.urls))
        if listing.urls:
            kept.append(address._replace(listing=listing))
    return kept


def _holds_a_mask(storage: Storage, url: str) -> bool:
    """Tell whether a file starts with only zeros and ones, after any header of NumPy's."""
    head = storage.find(url, _SNIFFED_BYTES) or b""
    values = head.partition(b"\n")[2] if is_npy(head) else head
    return bool(values) and max(values) <= 1


def _refuse_masks_without_ids(masks: set[str], files: list[str]) -> None:
    if masks and (unused := masks.difference(map(names.mask_of, files))):
        raise ConfigError(
            f"{redact_url(min(unused))} is named as a mask or labels are, but belongs to none of "
            "the token files. A mask is found by its name: labels_mask for token_ids, or "
            "label_mask for input_ids. Rename it, or name only the token files to train on all "
            "their tokens"
        )


def refuse_missing_companions(listing: Listing) -> None:
    """Refuse counted shards of which only some have a mask, or only some their documents."""
    rows = listing.rows
    filled = np.flatnonzero(rows["count"] > 0)
    flags = {"mask": summaries.has_mask, "list of documents": summaries.knows_documents}
    for companion, has_it in flags.items():
        is_there = has_it(rows[filled])
        if is_there.any() and not is_there.all():
            lacking = redact_url(listing.urls[filled[is_there.argmin()]])
            having = redact_url(listing.urls[filled[is_there.argmax()]])
            raise DataError(
                f"shard {lacking} has no {companion} beside it, but {having} has one. Copy it too, "
                "or make the files without one a subset of their own"
            )
