"""Finds a subset's shards, and the counts and offsets that already exist for them. It reads no shard."""

import contextlib
import fnmatch
import functools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from shardmix.catalog.finding import (
    folders,
    manifests,
    patterns,
    sidecars,
    spark_streams,
    split_names,
    splits,
    tables,
)
from shardmix.catalog.finding.manifests import Manifest, common_name
from shardmix.catalog.finding.patterns import Found
from shardmix.catalog.indexing import shared_index
from shardmix.catalog.listing import Listing, Origin
from shardmix.config.subset import ShardSettings
from shardmix.errors import ConfigError, errors_at
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import FORMATS, format_in_name, format_of, is_json
from shardmix.storage.base import AccessDenied, NotFound
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.text import first_few
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url

_LEVELS = 3  # how far above its shards a dataset's root may be
_LOCAL_WIDTH = 8  # files that are read at once, since a local path may be on a network filesystem
_CACHED_SHARDS = 2**19


class ManifestCache(SharedCache[Manifest | None]):
    """What was found at the addresses of manifests, so that the subsets of one folder read its index once."""

    def __init__(self) -> None:
        super().__init__(
            _CACHED_SHARDS, lambda manifest: 1 + len(manifest.listing.urls) if manifest else 1
        )
        self.tables = SharedCache[tables.Table | None](
            _CACHED_SHARDS, lambda table: 1 + len(table.files if table else ())
        )


def _is_index(listing: Listing) -> bool:
    return any(origin.offsets == "index" for origin in listing.origins)


class Finder:
    """Finds the shards of one subset or join. `format` is theirs, once `shards` has found them."""

    format: ShardFormat

    def __init__(self, settings: ShardSettings, storage: Storage, cache: ManifestCache) -> None:
        self._settings, self._storage, self._cache = settings, storage, cache
        self._wanted = FORMATS[settings.format] if settings.format else None
        self._probed: dict[str, Manifest | None] = {}
        self._has_seen_a_file = False

    def _cached(self, role: str, url: str, load: Callable[[], Manifest | None]) -> Manifest | None:
        return self._cache.get((role, url, repr(self._storage.options)), load)

    def shards(self) -> Listing:
        """The shards that the subset names, with counts for those that a manifest gave."""
        found = self._resolve_all()
        listing = Listing.joined([address.listing for address in found])
        if not listing.urls:
            raise ConfigError(f"{redact_url(self._settings.shards[0])} lists no shards")
        self._storage.expect(listing.urls)
        if len(set(listing.urls)) < len(listing.urls):
            twice = Counter(listing.urls).most_common(1)[0][0]
            raise ConfigError(
                f"shard {redact_url(twice)} is listed twice. To see it more often, raise a weight instead"
            )
        self.format = self._wanted or format_of(listing.urls)
        if self._settings.key and not self.format.has_rows:
            raise ConfigError(
                "key is for Parquet and JSON Lines. In a tar, the files' names give the key"
            )
        ours = [
            number for number, origin in enumerate(listing.origins) if origin.offsets == "index"
        ]
        unlisted = np.flatnonzero(np.isin(listing.rows["origin"], [-1, *ours])).tolist()
        globbed = [
            patterns.split_glob(address.text)[0] for address in found if address.kind == "glob"
        ]
        self._probe_around([*self._folders(listing, unlisted), *globbed])
        around = {url: manifest for url, manifest in self._probed.items() if manifest}
        listing = splits.of_one_split(listing, found, around, self._settings.split)
        listed_folders = [address for address in found if address.kind == "folder"]
        in_use = set(listing.urls) if listed_folders else set()
        for address in listed_folders:
            self._refuse_doubtful_folder(
                address.text, [url for url in address.shards if url in in_use]
            )
        return listing

    def _resolve_all(self) -> list[Found]:
        """What each address leads to. Neighbouring addresses that are shards themselves make one entry."""
        found: list[Found] = []
        names: list[str] = []
        for entry in self._settings.shards:
            for url in patterns.expand(entry):
                shard_or_more = self._resolve(url)
                if isinstance(shard_or_more, str):
                    names.append(shard_or_more)
                else:
                    found += Found("", "names", Listing.of(names)), shard_or_more
                    names = []
        found.append(Found("", "names", Listing.of(names)))
        return [address for address in found if address.shards]

    def _resolve(self, address: str) -> Found | str:
        """The shards that an address leads to, or else the one shard that it is."""
        url = address if urls.is_pipe(address) else address.rstrip("/")
        if patterns.is_glob(url):
            return self._matches(url)
        has_manifest_ending = not urls.is_pipe(url) and urls.name_of(url).lower().endswith(
            manifests.SUFFIXES
        )
        is_named_as_file = not patterns.is_folder(url) or (
            has_manifest_ending and not urls.is_local(url)
        )
        if url != address or not is_named_as_file or self._is_folder_after_all(url):
            return self._in_folder(url)
        is_rows = (
            self._wanted is FORMATS["jsonl"]
            and is_json(url)
            and not url.endswith(shared_index.AT_FOLDER)
        )
        return self._in_manifest(url) if has_manifest_ending and not is_rows else url

    def _is_folder_after_all(self, url: str) -> bool:
        """Spark names its folders like files, as in ``out.parquet``. Once one address is a file, all are."""
        if (
            self._has_seen_a_file
            or urls.is_local(url)
            or urls.is_http(url)
            or not urls.folder_of(url)
        ):
            return False
        with (
            contextlib.suppress(AccessDenied, NotFound),
            errors_at(f"shard {redact_url(url)}"),
        ):  # reading reports it
            if not self._is_remote_file(url) and self._storage.glob(f"{url}/**/*"):
                return True
        self._has_seen_a_file = True
        return False

    def _is_remote_file(self, url: str) -> bool:
        try:
            return not urls.is_local(url) and bool(self._storage.stat(url))
        except NotFound:
            return False

    def _in_manifest(self, url: str) -> Found:
        manifest = self._cached(
            "named", url, lambda: manifests.load(self._storage, url, self._storage.read(url))
        )
        self._probed[url] = manifest
        assert manifest is not None
        if manifest.splits or _is_index(manifest.listing):
            return Found(url, "manifest", self._from_index(manifest.listing, url, self._wanted))
        return Found(url, "list", manifest.listing)

    def _in_folder(self, folder: str) -> Found | str:
        roots = self._probe([f"{folder}/{name}" for name in manifests.AT_ROOT])
        if roots and self._wanted in (None, FORMATS["tar"]):
            return Found(folder, "manifest", Listing.of(list(roots[0].listing.urls)))
        if urls.is_http(folder):
            listed = self._in_http_folder(folder, or_shard=True).listing
            if listed.urls == [folder]:
                return folder
            self._probe_around([folder])
            return Found(folder, "manifest", self._from_index(listed, folder, self._wanted))
        files = self._storage.glob(f"{patterns.escaped(folder)}/**/*")
        shards = folders.shards_among(
            self._storage, folders.without_leftovers(files, folder), self._wanted, folder
        )
        if not shards and self._is_remote_file(folder):
            return folder
        if not shards:
            raise ConfigError(
                f"the folder {redact_url(folder)} holds no shards{self._other_files(files, folder)}"
            )
        if of_table := self._present_in_table(folder, shards, files):
            return Found(folder, "table", Listing.of(of_table))
        return Found(
            folder,
            "folder",
            Listing.of(spark_streams.committed(self._storage, self._cache.tables, shards)),
        )

    def _matches(self, pattern: str) -> Found:
        """An open ending, as in ``data/*``, leaves out the sidecars among the shards."""
        folder, rest = patterns.split_glob(pattern)
        if urls.is_http(pattern):
            listed = self._in_http_folder(urls.folder_of(pattern))
            fits = re.compile(fnmatch.translate(common_name(pattern))).match
            listing = listed.listing.only([bool(fits(name)) for name in listed.names])
            listing = self._from_index(
                listing, pattern, self._wanted if pattern.endswith("*") else None
            )
        else:
            files = folders.matched_files(self._storage, folder, rest)
            if pattern.endswith("*"):
                files = folders.shards_among(self._storage, files, self._wanted, pattern) or files
            of_table = self._present_in_table(folder, files)
            listing = Listing.of(
                of_table or spark_streams.committed(self._storage, self._cache.tables, files)
            )
        if not listing.urls:
            raise ConfigError(
                f"the pattern {redact_url(pattern)} matches nothing. If it is meant for folders, end it with /**/*"
            )
        return Found(pattern, "glob", listing)

    def _from_index(self, listing: Listing, place: str, wanted: ShardFormat | None) -> Listing:
        """An index covers a whole folder, such as its tars and the Parquet files that are joined to them."""
        if not (listing.urls and _is_index(listing)):
            return listing
        folder = folders.common_folder(listing.urls)
        shards = folders.shards_of_an_index(
            folders.without_leftovers(listing.urls, folder), wanted, place
        )
        chosen = set(self._present_in_table(folder, shards) or shards)
        return listing.only([url in chosen for url in listing.urls])

    def _present_in_table(
        self, folder: str, shards: list[str], files: list[str] | None = None
    ) -> list[str] | None:
        if not shards or (self._wanted or format_in_name(shards[0])) is not FORMATS["parquet"]:
            return None
        return tables.present_files(self._storage, self._cache.tables, folder, shards, files)

    def _refuse_doubtful_folder(self, folder: str, shards: list[str]) -> None:
        """Refuse a folder of which the user may not mean every shard that is left once the split is chosen."""
        if not shards:
            return
        if self.format.has_rows:
            folders.refuse_underscores(folder, shards)
        if not split_names.examples_of_several(
            splits.relative_paths(shards)[1]
        ):  # or else split: all has settled it
            folders.refuse_two_levels(folder, shards)

    def _other_files(self, files: list[str], folder: str) -> str:
        endings = {
            posixpath.splitext(url)[1] for url in folders.without_leftovers(files, folder)
        } - {""}
        known = self._settings.format or "tar, Parquet or JSON Lines"
        return f" of {known}. Its files end in {first_few(sorted(endings))}" if endings else ""

    def _in_http_folder(self, folder: str, or_shard: bool = False) -> Manifest:
        for manifest in self._probe(
            [f"{folder}/{name}" for name in (shared_index.AT_FOLDER, *manifests.BESIDE)]
        ):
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
        found = (
            map(look, new)
            if urls.all_local(new)
            else self._storage.side_by_side(look, new, "Looking for indexes")
        )
        self._probed.update(zip(new, found))
        present = filter(None, (self._probed[url] for url in dict.fromkeys(candidates)))
        return [
            manifest for manifest in present if manifest.listing.urls or not manifest.lost_splits
        ]

    def _probe_around(self, places: Iterable[str]) -> list[Manifest]:
        above, level = [], list(filter(None, places))
        for _ in range(_LEVELS):
            above += level
            level = [parent for parent in dict.fromkeys(map(urls.parent_of, level)) if parent]
        return self._probe([f"{folder}/{name}" for folder in above for name in manifests.AT_ROOT])

    @staticmethod
    def _folders(listing: Listing, numbers: list[int]) -> dict[str, list[int]]:
        by_folder = defaultdict(list)
        for number in numbers:
            by_folder[urls.folder_of(listing.urls[number])].append(number)
        by_folder.pop("", None)
        return by_folder

    def add_counts(self, listing: Listing) -> None:
        """Fill in what indexes and sidecars know. A shared index comes first, since it knows most."""
        if self._settings.index:
            self._from_named_index(listing, urls.normal(self._settings.index).rstrip("/"))
        indexed = [
            number for number, origin in enumerate(listing.origins) if origin.offsets == "index"
        ]
        others = np.flatnonzero(~np.isin(listing.rows["origin"], indexed)).tolist()
        # A manifest may span thousands of folders, so its first one decides whether the rest are searched.
        if not others or not self._probe(
            [f"{folder}/{shared_index.AT_FOLDER}" for folder in self._folders(listing, others[:1])]
        ):
            others = listing.uncounted()
        self._adopt(
            listing,
            others,
            self._probe([f"{f}/{shared_index.AT_FOLDER}" for f in self._folders(listing, others)]),
        )
        places = self._folders(listing, listing.uncounted())
        beside = self._probe([f"{folder}/{name}" for folder in places for name in manifests.BESIDE])
        self._adopt(listing, listing.uncounted(), [*self._probe_around(places), *beside])
        if self.format.sidecars:
            self._from_sidecars(listing)

    @staticmethod
    def _adopt(listing: Listing, numbers: list[int], found: list[Manifest]) -> None:
        if not found:
            return
        wanted = {common_name(listing.urls[number]): number for number in numbers}
        for manifest in found:
            pairs = {
                wanted.pop(name): manifest.numbers[name]
                for name in list(wanted)
                if name in manifest.numbers
            }
            listing.adopt(list(pairs), manifest.listing, list(pairs.values()))

    def _from_named_index(self, listing: Listing, place: str) -> None:
        url = place if urls.name_of(place) == shared_index.FILE else f"{place}/{shared_index.FILE}"

        def load() -> Manifest:
            data = self._storage.read(url)
            with manifests.reading(url):
                return Manifest(
                    shared_index.decode(manifests.parse_file(self._storage, data, url), url)
                )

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
                        listing.rows["count"][number], listing.rows["origin"][number] = (
                            count,
                            origin,
                        )
                break
        for number, known in enumerate(listing.origins):
            first = listing.urls[int(np.argmax(listing.rows["origin"] == number))]
            for sidecar in sidecars.kinds_for(self.format) if known.offsets is None else ():
                if (
                    sidecar.to_index
                    and sidecars.find_count(self._storage, self.format, sidecar, first) is not None
                ):
                    listing.origins[number] = Origin(sidecar.suffix, "sidecar")
                    break
