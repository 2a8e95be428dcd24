"""Recognizes the folders that `save_to_disk` of Hugging Face's datasets writes.

A dataset's ``state.json`` lists its Arrow files in order. The folder may hold others, since `map`
and `shuffle` leave their caches there. A ``dataset_dict.json`` lists splits, each in a subfolder.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from shardmix.catalog.finding.metadata_files import decompress, parse_errors, parse_file
from shardmix.errors import DataError
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.text import printable

STATE = "state.json"
DATASET_DICT = "dataset_dict.json"
FILES_KEY = "_data_files"


def find_manifest(storage: Storage, folder: str) -> str | None:
    """Return the URL of the file that lists a saved dataset, or None if the folder is none."""
    if _find_state(storage, folder) is not None:
        return f"{folder}/{STATE}"
    data = storage.find(f"{folder}/{DATASET_DICT}", decides_samples=True)
    if data is not None and b'"splits"' in decompress(storage, data):
        return f"{folder}/{DATASET_DICT}"
    return None


def _find_state(storage: Storage, folder: str) -> bytes | None:
    """Return a folder's ``state.json``, unless it has none or that is another tool's."""
    data = storage.find(f"{folder}/{STATE}", decides_samples=True)
    if data is None or FILES_KEY.encode() not in decompress(storage, data):
        return None
    return data


def files_in_state(state: Any, folder: str) -> list[str]:
    """Return the URLs of the Arrow files that a parsed ``state.json`` lists."""
    if state.get("_indices_data_files"):
        raise ValueError(
            "the dataset is a selection of its files' rows, as early versions of datasets saved "
            "it. Load it and save it again"
        )
    return [_child(folder, entry["filename"]) for entry in state[FILES_KEY]]


def files_by_split(storage: Storage, dataset_dict: Any, folder: str) -> dict[str, list[str]]:
    """Return the Arrow files of each split that a parsed ``dataset_dict.json`` lists."""

    def files_of(split: str) -> list[str]:
        subfolder = _child(folder, split)
        return _parse_state(storage, storage.read(f"{subfolder}/{STATE}"), subfolder)

    splits = list(dataset_dict["splits"])
    return dict(zip(splits, storage.side_by_side(files_of, splits, "Reading the splits")))


def has_saved_dataset(storage: Storage, shards: Sequence[str]) -> bool:
    """Return whether any of some Arrow files is in the folder of a saved dataset."""
    folders = list(dict.fromkeys(map(urls.folder_of, shards)))
    find_state = functools.partial(_find_state, storage)
    return any(storage.side_by_side(find_state, folders, "Looking for saved datasets"))


def without_cache_files(
    storage: Storage, shards: Sequence[str], files: Sequence[str], is_wanted: Callable[[str], bool]
) -> list[str]:
    """Put Arrow files that a listing found in their datasets' order, and drop those of no dataset.

    A folder's files stay as they are if its ``state.json`` has none of them, or if it has none.

    Args:
        storage: Reads each ``state.json``.
        shards: The Arrow files that were found.
        files: All that were found, which show a dataset that has lost every Arrow file.
        is_wanted: Tells whether the listing would have found a URL, had the file been there.
    """
    by_folder: dict[str, list[str]] = {}
    for url in shards:
        by_folder.setdefault(urls.folder_of(url), []).append(url)
    for url in files:
        if url.endswith(f"/{STATE}"):
            by_folder.setdefault(urls.folder_of(url), [])

    def kept_in(folder: str) -> list[str]:
        data = _find_state(storage, folder)
        listed = [] if data is None else _parse_state(storage, data, folder)
        found = set(by_folder[folder])
        for url in listed:
            if url not in found and is_wanted(url):
                raise DataError(
                    f"{urls.redact_url(url)} is missing, though the {STATE} beside it lists it. "
                    "Copy or save the dataset again"
                )
        return [url for url in listed if url in found] or by_folder[folder]

    kept = storage.side_by_side(kept_in, list(by_folder), "Looking for saved datasets")
    return [url for of_folder in kept for url in of_folder]


def _parse_state(storage: Storage, data: bytes, folder: str) -> list[str]:
    with parse_errors(f"{folder}/{STATE}"):
        return files_in_state(parse_file(storage, data, STATE), folder)


def _child(folder: str, name: str) -> str:
    if "/" in name or "::" in name or name in ("", ".", ".."):
        raise ValueError(f"it lists {printable(name)!r}, which is not a name inside its folder")
    return urls.join(folder, name) if urls.is_http(folder) else f"{folder}/{name}"
