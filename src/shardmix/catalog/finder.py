"""Finds a subset's shards, and the counts and offsets that already exist for them. It reads no shard."""

import fnmatch
import functools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from shardmix.catalog import manifests, patterns, shared_index, sidecars
from shardmix.catalog.listing import Listing, Origin
from shardmix.catalog.manifests import Manifest, common_name
from shardmix.config.subset import ShardSettings
from shardmix.errors import ConfigError, warn
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import FORMATS, format_of, is_json, is_shard
from shardmix.storage.base import NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.text import first_few, suggest
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url

_LEVELS = 3  # how far above its shards a dataset's root may be
_LOCAL_WIDTH = 8  # files that are read at once, since a local path may be on a network filesystem
_CACHED_SHARDS = 2**19


class ManifestCache(SharedCache[Manifest | None]):
    """What was found at the addresses of manifests, so that the subsets of one folder read its index once."""

    def __init__(self) -> None:
        super().__init__(_CACHED_SHARDS, lambda manifest: 1 + len(manifest.listing.urls) if manifest else 1)


class Finder:
    """Finds the shards of one subset or join. `format` is theirs, once `shards` has found them."""

    format: ShardFormat

    def __init__(self, settings: ShardSettings, storage: Storage, cache: ManifestCache) -> None:
        self._settings, self._storage, self._cache = settings, storage, cache
        self._wanted = FORMATS[settings.format] if settings.format else None
        self._probed: dict[str, Manifest | None] = {}

    def _cached(self, role: str, url: str, load: Callable[[], Manifest | None]) -> Manifest | None:
        return self._cache.get((role, url, repr(self._storage.options)), load)

    def shards(self) -> Listing:
        """The shards that the subset names, with counts for those that a manifest gave."""
        listings: list[Listing] = []
        loose: list[str] = []
        for url in (url for entry in self._settings.shards for url in patterns.expand(entry)):
            found = self._resolve(url)
            if isinstance(found, Listing):
                listings += Listing.of(loose), found
                loose = []
            else:
                loose += found
        listing = Listing.joined([*listings, Listing.of(loose)])
        if not listing.urls:
            raise ConfigError(f"{redact_url(self._settings.shards[0])} lists no shards")
        if len(set(listing.urls)) < len(listing.urls):
            twice = Counter(listing.urls).most_common(1)[0][0]
            raise ConfigError(
                f"shard {redact_url(twice)} is listed twice. To see it more often, raise a weight instead"
            )
        self.format = self._wanted or format_of(listing.urls)
        if self._settings.key and not self.format.has_rows:
            raise ConfigError("key is for Parquet and JSON Lines. In a tar, the files' names give the key")
        ours = [number for number, origin in enumerate(listing.origins) if origin.offsets == "index"]
        self._probe_around(
            self._folders(listing, np.flatnonzero(np.isin(listing.rows["origin"], [-1, *ours])).tolist())
        )
        return self._split(listing)

    def _resolve(self, url: str) -> Listing | list[str]:
        if patterns.is_glob(url):
            return self._matches(url)
        if self._wanted is FORMATS["jsonl"] and is_json(url) and not url.endswith(shared_index.AT_FOLDER):
            return [url]
        if not urls.is_pipe(url) and urls.name_of(url).lower().endswith(manifests.SUFFIXES):
            manifest = self._cached("named", url, lambda: manifests.load(self._storage, url, self._storage.read(url)))
            self._probed[url] = manifest
            assert manifest is not None
            return self._of_one_format(manifest.listing, url)
        if not patterns.is_folder(url):
            return [url]
        roots = self._probe([f"{url}/{name}" for name in manifests.AT_ROOT])
        if roots and self._wanted in (None, FORMATS["tar"]):
            return list(roots[0].listing.urls)
        if urls.is_http(url):
            return self._of_one_format(self._in_http_folder(url, or_shard=True).listing, url)
        found = patterns.in_folder(self._storage, url, self._wanted) or self._if_file(url)
        if not found:
            raise ConfigError(f"the folder {redact_url(url)} holds no shards{self._other_files(url)}")
        if self._settings.split is None:
            patterns.warn_of_mixed_splits(url, found)
        return found

    def _matches(self, pattern: str) -> Listing | list[str]:
        found: Listing | list[str]
        if urls.is_http(pattern):
            listed = self._in_http_folder(urls.folder_of(pattern))
            fits = re.compile(fnmatch.translate(common_name(pattern))).match
            found = listed.listing.only([bool(fits(name)) for name in listed.names])
            found = self._of_one_format(found, pattern) if pattern.endswith("*") else found
        else:
            found = patterns.matches(self._storage, pattern, self._wanted)
        if not (found.urls if isinstance(found, Listing) else found):
            raise ConfigError(f"the pattern {redact_url(pattern)} matches nothing")
        return found

    def _of_one_format(self, listing: Listing, place: str) -> Listing:
        """An index covers a whole folder, such as its tars and the Parquet files that are joined to them."""
        if all(origin.offsets != "index" for origin in listing.origins):
            return listing
        chosen = set(patterns.shards_among(listing.urls, self._wanted, place))
        others = [url not in chosen and is_shard(url) for url in listing.urls]
        return listing.only([not other for other in others]) if chosen and any(others) else listing

    def _other_files(self, folder: str) -> str:
        endings = {posixpath.splitext(url)[1] for url in self._storage.glob(f"{folder}/*")} - {""}
        known = self._settings.format or "tar, Parquet or JSON Lines"
        return f" of {known}. Its files end in {first_few(sorted(endings))}" if endings else ""

    def _if_file(self, url: str) -> list[str]:
        try:
            return [] if urls.is_local(url) or not self._storage.stat(url) else [url]
        except NotFound:
            return []

    def _in_http_folder(self, folder: str, or_shard: bool = False) -> Manifest:
        for manifest in self._probe([f"{folder}/{name}" for name in (shared_index.AT_FOLDER, *manifests.BESIDE)]):
            return manifest
        if or_shard and self._storage.find(folder, 512):
            return Manifest(Listing.of([folder]))
        raise ConfigError(
            f"HTTP cannot list {redact_url(folder)}, and no index was found there. Name the shards with braces, "
            "such as shard-{000..099}.tar, or name a manifest"
        )

    def _probe(self, candidates: list[str]) -> list[Manifest]:
        """The manifests among some addresses where one may be."""

        def look(url: str) -> Manifest | None:
            return self._cached("found", url, lambda: manifests.find(self._storage, url))

        new = [url for url in dict.fromkeys(candidates) if url not in self._probed]
        found = map(look, new) if urls.all_local(new) else self._storage.side_by_side(look, new, "Looking for indexes")
        self._probed.update(zip(new, found))
        return [manifest for url in dict.fromkeys(candidates) if (manifest := self._probed[url])]

    def _probe_around(self, folders: dict[str, list[int]]) -> list[Manifest]:
        above, level = [], list(folders)
        for _ in range(_LEVELS):
            above += level
            level = [parent for parent in dict.fromkeys(map(urls.parent_of, level)) if parent]
        return self._probe([f"{folder}/{name}" for folder in above for name in manifests.AT_ROOT])

    @staticmethod
    def _folders(listing: Listing, numbers: list[int]) -> dict[str, list[int]]:
        folders = defaultdict(list)
        for number in numbers:
            folders[urls.folder_of(listing.urls[number])].append(number)
        folders.pop("", None)
        return folders

    def _split(self, listing: Listing) -> Listing:
        """Apply the splits and excludes of Energon and timm, so that validation data stays out of training."""
        wanted, applied = self._settings.split, False
        for url, manifest in self._probed.items():
            if manifest is None or not (manifest.splits or manifest.barred):
                continue
            spelt = {common_name(shard): shard for shard in listing.urls}

            def among(shards: Iterable[str], spelt: dict[str, str] = spelt) -> set[str]:
                return {spelt[name] for name in map(common_name, shards) if name in spelt}

            covered = {shard for name, shard in spelt.items() if name in manifest.numbers}
            barred = among(manifest.barred)
            if not covered:
                continue
            applied = True
            listing.excluded |= {
                own: keys for shard, keys in manifest.listing.excluded.items() for own in among([shard])
            }
            members = {split: spelt.keys() & names for split, names in manifest.names_of_splits.items()}
            held = {split: {spelt[name] for name in names} for split, names in members.items() if names}
            if wanted == "all" or (wanted is None and len(held) < 2):
                keep = covered if wanted or not held else next(iter(held.values()))
            elif (wanted or "train") in held:
                keep = held[wanted or "train"]
            else:
                raise ConfigError(
                    f"split: {redact_url(url)} has no split {wanted or 'train'!r} here. {suggest(wanted, held)}"
                )
            if wanted is None and held and covered - keep - barred:
                used = "train" if len(held) > 1 else first_few(held)
                warn(
                    f"{redact_url(url)}: only the split {used} is used, of {first_few(held)}. "
                    "Set split to one of them, or all"
                )
            listing = listing.only([(u in keep or u not in covered) and u not in barred for u in listing.urls])
        if wanted not in (None, "all") and not applied:
            raise ConfigError(f"split: {wanted!r} is set, but no Energon or timm manifest covers these shards")
        return listing

    def add_counts(self, listing: Listing) -> None:
        """Fill in what indexes and sidecars know. A shared index comes first, since it knows most."""
        if self._settings.index:
            self._from_named_index(listing, urls.normal(self._settings.index).rstrip("/"))
        indexed = [number for number, origin in enumerate(listing.origins) if origin.offsets == "index"]
        others = np.flatnonzero(~np.isin(listing.rows["origin"], indexed)).tolist()
        # A manifest may span thousands of folders, so its first one decides whether the rest are searched.
        if not others or not self._probe(
            [f"{folder}/{shared_index.AT_FOLDER}" for folder in self._folders(listing, others[:1])]
        ):
            others = listing.uncounted()
        self._adopt(
            listing, others, self._probe([f"{f}/{shared_index.AT_FOLDER}" for f in self._folders(listing, others)])
        )
        folders = self._folders(listing, listing.uncounted())
        beside = self._probe([f"{folder}/{name}" for folder in folders for name in manifests.BESIDE])
        self._adopt(listing, listing.uncounted(), [*self._probe_around(folders), *beside])
        if self.format.sidecars:
            self._from_sidecars(listing)

    @staticmethod
    def _adopt(listing: Listing, numbers: list[int], found: list[Manifest]) -> None:
        if not found:
            return
        wanted = {common_name(listing.urls[number]): number for number in numbers}
        for manifest in found:
            pairs = {wanted.pop(name): manifest.numbers[name] for name in list(wanted) if name in manifest.numbers}
            listing.adopt(list(pairs), manifest.listing, list(pairs.values()))

    def _from_named_index(self, listing: Listing, place: str) -> None:
        url = place if urls.name_of(place) == shared_index.FILE else f"{place}/{shared_index.FILE}"

        def load() -> Manifest:
            data = self._storage.read(url)
            with manifests.reading(url):
                return Manifest(shared_index.decode(manifests.parse_file(self._storage, data, url), url))

        manifest = self._cached("index", url, load)
        assert manifest is not None
        index = manifest.listing
        pairs = shared_index.match(index, listing.urls)
        if not pairs:
            raise ConfigError(f"index: {redact_url(url)} covers none of these shards")
        listing.adopt(list(pairs), index, list(pairs.values()))

    def _from_sidecars(self, listing: Listing) -> None:
        """A folder's first shard decides which kind of sidecar the others are asked for."""
        for numbers in self._folders(listing, listing.uncounted()).values():
            shards = [listing.urls[number] for number in numbers]
            for sidecar in sidecars.kinds_for(self.format):
                if sidecars.find_count(self._storage, self.format, sidecar, shards[0]) is None:
                    continue
                if sidecars.counts_videos_of_clips(self._storage, self.format, sidecar, shards[0]):
                    break
                place = sidecar.suffix if sidecar.to_index else f"its {sidecar.suffix}"
                origin = listing.origin(Origin(place, "sidecar" if sidecar.to_index else None))
                find = functools.partial(sidecars.find_count, self._storage, self.format, sidecar)
                title = f"Reading the counts in *{sidecar.suffix}"
                if urls.is_local(shards[0]):
                    counts = in_order(find, shards, _LOCAL_WIDTH, title)
                else:
                    counts = self._storage.side_by_side(find, shards, title)
                for number, count in zip(numbers, counts, strict=True):
                    if count is not None:
                        listing.rows["count"][number], listing.rows["origin"][number] = count, origin
                break
        for number, known in enumerate(listing.origins):
            first = listing.urls[int(np.argmax(listing.rows["origin"] == number))]
            for sidecar in sidecars.kinds_for(self.format) if known.offsets is None else ():
                if sidecar.to_index and sidecars.find_count(self._storage, self.format, sidecar, first) is not None:
                    listing.origins[number] = Origin(sidecar.suffix, "sidecar")
                    break
