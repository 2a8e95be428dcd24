"""Takes the sample counts of shards from files that have them, so that no shard must be read.

Each ``add_from_...`` function tries one kind of file, and changes the `Listing` in place.
"""

import functools
from collections import defaultdict

import numpy as np

from shardmix.catalog import shared_index
from shardmix.catalog.finding import sidecars
from shardmix.catalog.finding.manifest_search import BESIDE_SHARDS, ManifestSearch
from shardmix.catalog.finding.manifests import Manifest, canonical_name
from shardmix.catalog.listing import Listing, Origin
from shardmix.errors import ConfigError
from shardmix.formats.base import ShardFormat, Sidecar
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url

_LOCAL_THREADS = 8  # more than one, because a local path may be on a network filesystem


def group_by_folder(listing: Listing, shards: list[int]) -> dict[str, list[int]]:
    """Group some shards, given by their numbers, by folder. A command has none, and is left out."""
    by_folder = defaultdict(list)
    for shard in shards:
        by_folder[urls.folder_of(listing.urls[shard])].append(shard)
    by_folder.pop("", None)
    return by_folder


def add_from_named_index(listing: Listing, search: ManifestSearch, location: str) -> None:
    """Take counts from the shared index at `location`, which is its folder or its index.json."""
    url = urls.normal(location).rstrip("/")
    if urls.name_of(url) != shared_index.FILE:
        url = f"{url}/{shared_index.FILE}"
    index = search.load_index(url)
    entry_of_shard = shared_index.match(index, listing.urls)
    if not entry_of_shard:
        raise ConfigError(
            f"index: {redact_url(url)} covers none of these shards. Run `shardmix index` on them"
        )
    listing.adopt(list(entry_of_shard), index, list(entry_of_shard.values()))


def add_by_names(listing: Listing, names: list[str], search: ManifestSearch, place: str) -> None:
    """Take counts from the shared index in the folder `place`, whose shards have these names."""
    for index in search.find_in([place], [shared_index.FILE]):
        entries = {
            url.removeprefix(f"{urls.folder_of(place)}/"): number
            for number, url in enumerate(index.listing.urls)
        }
        indexed = [shard for shard, name in enumerate(names) if name in entries]
        listing.adopt(indexed, index.listing, [entries[names[shard]] for shard in indexed])


def add_from_folder_indexes(listing: Listing, search: ManifestSearch) -> None:
    """Take counts from the shared indexes in the shards' folders, even over those of a manifest."""

    def indexes_of(shards: list[int]) -> list[Manifest]:
        return search.find_in(group_by_folder(listing, shards), [shared_index.AT_FOLDER])

    shards = np.flatnonzero(~listing.is_from_an_index()).tolist()
    # A manifest may span thousands of folders. If the first has no index, search only the folders
    # of the shards that still need a count.
    if not indexes_of(shards[:1]):
        shards = listing.uncounted()
    _copy_counts(listing, shards, indexes_of(shards))


def add_from_manifests(listing: Listing, search: ManifestSearch) -> None:
    """Take missing counts from other tools' manifests in and above the shards' folders."""
    shards = listing.uncounted()
    folders = group_by_folder(listing, shards)
    beside = search.find_in(folders, BESIDE_SHARDS)
    above = search.find_above(folders)
    _copy_counts(listing, shards, above + beside)


def _copy_counts(listing: Listing, shards: list[int], manifests: list[Manifest]) -> None:
    """Give each of the `shards` the entry of the first manifest that lists it."""
    if not manifests:
        return
    waiting = {canonical_name(listing.urls[shard]): shard for shard in shards}
    for manifest in manifests:
        entry_numbers = manifest.entry_numbers
        listed = [name for name in waiting if name in entry_numbers]
        listed_shards = [waiting.pop(name) for name in listed]
        entries = [entry_numbers[name] for name in listed]
        listing.adopt(listed_shards, manifest.listing, entries)


def add_from_sidecars(listing: Listing, storage: Storage, shard_format: ShardFormat) -> None:
    """Take missing counts from the files beside each shard, and note those that can be an index."""
    for shards in group_by_folder(listing, listing.uncounted()).values():
        # A folder's first shard decides which kind of sidecar the others are asked for.
        sidecar = sidecars.kind_with_count(storage, shard_format, listing.urls[shards[0]])
        if sidecar is not None:
            _read_sidecar_counts(listing, shards, storage, shard_format, sidecar)

    # Shards that got only a count, as from a manifest, may still have an index in a sidecar.
    for number, origin in enumerate(listing.origins):
        if origin.offsets is not None:
            continue
        first_shard = int(np.argmax(listing.rows["origin"] == number))
        sidecar = sidecars.kind_with_index(storage, shard_format, listing.urls[first_shard])
        if sidecar is not None:
            listing.origins[number] = Origin(sidecar.suffix, "sidecar")


def _read_sidecar_counts(
    listing: Listing,
    shards: list[int],
    storage: Storage,
    shard_format: ShardFormat,
    sidecar: Sidecar,
) -> None:
    if sidecar.to_index:
        origin = listing.origin(Origin(sidecar.suffix, "sidecar"))
    else:
        origin = listing.origin(Origin(f"its {sidecar.suffix}"))

    shard_urls = [listing.urls[shard] for shard in shards]
    find_count = functools.partial(sidecars.find_count, storage, shard_format, sidecar)
    title = f"Reading the counts in *{sidecar.suffix}"
    if urls.is_local(shard_urls[0]):
        counts = in_order(find_count, shard_urls, _LOCAL_THREADS, title)
    else:
        counts = storage.side_by_side(find_count, shard_urls, title)

    for shard, count in zip(shards, counts, strict=True):
        if count is not None:
            listing.rows["count"][shard] = count
            listing.rows["origin"][shard] = origin
