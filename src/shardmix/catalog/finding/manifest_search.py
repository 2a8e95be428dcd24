"""Looks for manifests at the places where tools write them, and asks for each place only once."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

from shardmix.catalog import shared_index
from shardmix.catalog.finding import manifests
from shardmix.catalog.finding.manifests import AT_DATASET_ROOT, Manifest, UnreadableSplits
from shardmix.catalog.finding.metadata_files import parse_errors, parse_file, warn_of_unusable
from shardmix.catalog.listing import Listing
from shardmix.errors import ConfigError, DataError
from shardmix.storage.base import AccessDenied
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.text import to_text

BESIDE_SHARDS = ("sizes.json", "shardindex.json")  # the manifests of open_clip and wids
_SEARCHED_LEVELS = 3  # a dataset's root is the shards' folder or one of the two above it


class ManifestSearch:
    """Loads the manifests of one subset, and remembers which it has found.

    Args:
        storage: Reads the files.
        cache: Is shared with the other subsets of the mix.
    """

    def __init__(self, storage: Storage, cache: SharedCache[Manifest | None]) -> None:
        self._storage = storage
        self._cache = cache
        self._visited: dict[str, Manifest | None] = {}  # by URL, with None where there is none

    def found(self) -> dict[str, Manifest]:
        """Return the manifests that were named or found so far, by URL."""
        return {url: manifest for url, manifest in self._visited.items() if manifest}

    def load_named(self, url: str) -> Manifest | None:
        """Load a manifest that ``shards`` names. It is an error if that fails.

        Return None if the file turns out to be a shard.
        """

        def load() -> Manifest | None:
            data = manifests.read_unless_rows(self._storage, url)
            return None if data is None else manifests.load(self._storage, url, data)

        manifest = self._cached("named", url, load)
        self._visited[url] = manifest
        return manifest

    def load_index(self, url: str) -> Listing:
        """Load the shared index that the `index` setting names, with shards as it spells them."""

        def load() -> Manifest:
            data = self._storage.read(url)
            with parse_errors(url):
                document = parse_file(self._storage, data, url)
                return Manifest(shared_index.decode(document, url))

        manifest = self._cached("index", url, load)
        assert manifest is not None
        return manifest.listing

    def find_in(self, folders: Iterable[str], names: Sequence[str]) -> list[Manifest]:
        """Return the usable manifests that have one of the `names` in one of the `folders`."""
        candidates = dict.fromkeys(f"{folder}/{name}" for folder in folders for name in names)
        self._visit([url for url in candidates if url not in self._visited])
        usable = []
        for url in candidates:
            manifest = self._visited[url]
            if manifest and (manifest.listing.urls or not manifest.splits_error):
                usable.append(manifest)
        return usable

    def find_above(self, folders: Iterable[str]) -> list[Manifest]:
        """Return the manifests of the datasets whose root is one of the `folders`, or above one."""
        possible_roots: list[str] = []
        level = [folder for folder in folders if folder]
        for _ in range(_SEARCHED_LEVELS):
            possible_roots += level
            parents = dict.fromkeys(map(urls.parent_of, level))
            level = [parent for parent in parents if parent]
        return self.find_in(possible_roots, AT_DATASET_ROOT)

    def _visit(self, candidates: list[str]) -> None:
        if not candidates:
            return
        options = repr(self._storage.options)
        keys = {url: ("found", url, options) for url in candidates}

        def find(url: str) -> Manifest | None:
            return self._cache.get(keys[url], lambda: _find_manifest(self._storage, url))

        results: Iterable[Manifest | None]
        # Subsets often share their folders, and what another has asked for needs no threads.
        if urls.all_local(candidates) or all(key in self._cache for key in keys.values()):
            results = map(find, candidates)
        else:
            results = self._storage.side_by_side(find, candidates, "Looking for indexes")
        self._visited.update(zip(candidates, results))

    def _cached(self, role: str, url: str, load: Callable[[], Manifest | None]) -> Manifest | None:
        return self._cache.get((role, url, repr(self._storage.options)), load)


def _find_manifest(storage: Storage, url: str) -> Manifest | None:
    """Return the manifest at `url`, or None if there is none.

    An unusable file is skipped with a warning, unless it may state splits. Then the result has no
    shards, and a `splits_error`.
    """
    is_at_dataset_root = url.endswith(AT_DATASET_ROOT)
    try:
        data = storage.find(url, decides_samples=is_at_dataset_root)
    except AccessDenied as error:
        if not urls.is_local(url):
            raise
        return Manifest(Listing.of([]), splits_error=str(error))
    if data is None:
        return None

    # A corrupt index of ours is an error. But a server may answer with an error page in its place.
    is_our_index = shared_index.FORMAT.encode() in data[:100]
    if url.endswith(shared_index.AT_FOLDER) and is_our_index:
        return manifests.load(storage, url, data)

    try:
        return manifests.load(storage, url, data, required=False)
    except UnreadableSplits:
        raise
    except (DataError, ConfigError) as error:
        if is_at_dataset_root and _may_state_splits(storage, url, data):
            return Manifest(Listing.of([]), splits_error=str(error))
        if urls.name_of(url) != "info.json":  # many tools write a file of that name
            warn_of_unusable(storage, url, error)
    return None


def _may_state_splits(storage: Storage, url: str, data: bytes) -> bool:
    """Return whether an unusable file may be a corrupt manifest of Energon or timm."""
    name = urls.name_of(url)
    if name.endswith("info.json") and "splits" in to_text(data, "replace"):
        return True
    if name == "info.json":
        return False
    if name == "_info.json":
        with contextlib.suppress(ValueError, DataError):
            # A file that parses and has no splits is intact, and belongs to some other tool.
            return "splits" in str(parse_file(storage, data, name))
    # Some servers answer with an error page, and status 200, for every file that they lack.
    is_error_page = urls.is_http(url) and storage.find(f"{url}.absent", 1) is not None
    return not is_error_page
