"""Parses the files that list shards.

Those are our shared index, plain lists, the manifests of wids, timm, open_clip and Energon, and the
files of a dataset that Hugging Face's datasets saved.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardmix.catalog import shared_index
from shardmix.catalog.finding import saved_datasets
from shardmix.catalog.finding.metadata_files import TEXT_LIST_SUFFIXES, parse_errors, parse_file
from shardmix.catalog.finding.patterns import expand_braces
from shardmix.catalog.listing import Listing, Origin
from shardmix.config.values import MOST_SAMPLES, sample_count
from shardmix.errors import DataError
from shardmix.formats.registry import is_json, is_shard, mentions_shard
from shardmix.formats.signatures import ONE_JSON_ARRAY, ONE_JSON_OBJECT
from shardmix.storage.storage import Storage
from shardmix.util import suffixes, urls
from shardmix.util.text import printable, to_text
from shardmix.util.urls import redact_url

T = TypeVar("T")

SUFFIXES = (".json", ".yaml", ".yml", *TEXT_LIST_SUFFIXES)

_ENERGON_FOLDER = ".nv-meta"
# The manifests of Energon and timm. They may state splits, and may lie above the shards' folder.
AT_DATASET_ROOT = (
    f"{_ENERGON_FOLDER}/.info.json",
    f"{_ENERGON_FOLDER}/.info.yaml",
    "_info.json",
    "info.json",
)

_MANIFEST_KEYS = (
    "shardlist",
    "wids_version",
    "shard_counts",
    "splits",
    "format",
    saved_datasets.FILES_KEY,
)
_MAX_WIDS_DEPTH = 8  # of manifests that include other manifests
_INSPECTED_ENTRIES = 100  # tell whether a list holds shards or samples
_INSPECTED_BYTES = 2**16  # do so in a file that may be too large to parse
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
# A key of an entry of wids. The shard's ending must end a word, unlike that in www.target.com.
_KEY_OF_A_SHARD = re.compile(
    rf'"nsamples"\s*:|"url"\s*:\s*"[^"]*({"|".join(map(re.escape, suffixes.ALL))})(?![a-z])'
)
_TYPE_NAMES: dict[type, str] = {list: "a list", dict: "a mapping", str: "a string"}

# What error messages call each kind of file.
_PLAIN_LIST = "list of shards"
_WIDS = "wids manifest"
_TIMM = "timm manifest"
_ENERGON = "Energon manifest"
_ENERGON_SPLITS = "Energon split file"


class UnreadableSplits(DataError):
    """Energon's split file is corrupt. Going on without it would train on validation data."""


@dataclass
class Manifest:
    """The shards that one file lists. Several subsets may share it, so none may change it."""

    listing: Listing
    splits: dict[str, set[str]] = field(default_factory=dict)
    """The URLs of the shards in each split."""
    excluded_shards: set[str] = field(default_factory=set)
    """The URLs of the shards that are never read, whatever the split."""
    splits_error: str = ""
    """What is wrong, if the dataset may have splits that cannot be read."""

    @functools.cached_property
    def names(self) -> list[str]:
        """The `canonical_name` of each shard."""
        return list(map(canonical_name, self.listing.urls))

    @functools.cached_property
    def entry_numbers(self) -> dict[str, int]:
        """Where each shard first occurs in the listing, by its `canonical_name`."""
        return _first_positions(self.names)

    @functools.cached_property
    def names_by_split(self) -> dict[str, set[str]]:
        """The `canonical_name` of the shards in each split."""
        return {split: set(map(canonical_name, shards)) for split, shards in self.splits.items()}


def _first_positions(items: list[str]) -> dict[str, int]:
    # Going backwards lets an earlier position overwrite a later one.
    return dict(zip(reversed(items), reversed(range(len(items)))))


def canonical_name(url: str) -> str:
    """Return a name that is the same for all spellings of a shard's URL, signed or not."""
    return shared_index.entry_name(url, beside=False)


def index_origins(listing: Listing) -> list[int]:
    """Return the numbers of those origins of a listing that are shared indexes."""
    return [number for number, origin in enumerate(listing.origins) if origin.offsets == "index"]


def dataset_root(url: str) -> str:
    """Return the folder that a manifest describes, given that it is one of `AT_DATASET_ROOT`."""
    return urls.folder_of(url).removesuffix(f"/{_ENERGON_FOLDER}")


def is_manifest(document: Any) -> bool:
    """Return whether a parsed file is a manifest and not a config, which has the same suffixes."""
    if isinstance(document, list):
        return True
    if not isinstance(document, dict) or "subsets" in document:
        return False
    return any(key in _MANIFEST_KEYS or mentions_shard(key) for key in document)


def read_unless_rows(storage: Storage, url: str) -> bytes | None:
    """Read a file that ``shards`` names, or return None if it is a JSON array of samples.

    Such a file, as LLaVA's data is, has a manifest's suffix. Only its start is read.
    """
    if not is_json(url) or url.endswith(shared_index.AT_FOLDER):
        return storage.read(url)
    head = storage.read(url, _INSPECTED_BYTES)
    text = to_text(head, "ignore")
    if _ARRAY_OF_OBJECTS.match(text) and not _KEY_OF_A_SHARD.search(text):
        return None
    return head if len(head) < _INSPECTED_BYTES else storage.read(url)


def load(storage: Storage, url: str, data: bytes, required: bool = True) -> Manifest | None:
    """Parse a manifest of any known kind. A file of another kind is a `DataError`.

    Args:
        storage: Reads the files that the manifest refers to.
        url: Where the manifest lies. Its shards are relative to that.
        data: The contents of the file.
        required: Whether the user named the file. If it was only found, it cannot be a plain list,
            and an ``info.json`` of another kind gives None, because many tools write one.
    """
    name = urls.name_of(url)
    with parse_errors(url):
        parse = _parse_named_file if required else parse_file
        document = parse(storage, data, name)
        if required and isinstance(document, list):
            _refuse_samples(document)
            return Manifest(_shard_list(document, urls.folder_of(url), url, _PLAIN_LIST))
        if isinstance(document, dict) and (manifest := _from_mapping(storage, document, url)):
            return manifest
        if not required and name == "info.json":
            return None

        problem = "it is not a manifest of shardmix, wids, timm, open_clip or Energon"
        if required and name.lower().endswith(".json"):
            problem += f". If it is JSON Lines, set format: jsonl. Otherwise {ONE_JSON_OBJECT}"
        raise ValueError(problem)


def _parse_named_file(storage: Storage, data: bytes, name: str) -> Any:
    """Parse a file that ``shards`` names, and give a hint if it may be no manifest at all."""
    try:
        return parse_file(storage, data, name)
    except UnicodeError:
        raise ValueError("a list of shards must be UTF-8 or UTF-16 text, and it is not") from None
    except ValueError as error:
        if "Extra data" not in str(error):  # what json says of a second line
            raise
        hint = "If it is JSON Lines and no manifest, set format: jsonl"
        raise ValueError(f"{error}. {hint}") from None


def _from_mapping(storage: Storage, document: dict[str, Any], url: str) -> Manifest | None:
    """Tell by its keys which tool wrote a manifest, and parse it. Return None if none did."""
    folder = urls.folder_of(url)
    if shared_index.is_index(document):
        listing = shared_index.decode(document, url)
        listing.urls = _resolve_names(urls.folder_of(folder), listing.urls)
        return Manifest(listing)
    if "shardlist" in document or ("wids_version" in document and "datasets" in document):
        return Manifest(_wids(storage, document, folder, url))
    if "shard_counts" in document:
        return _energon(storage, document, url)
    if _is_timm(document):
        return _timm(document["splits"], url)
    if saved_datasets.FILES_KEY in document:
        return Manifest(Listing.of(saved_datasets.files_in_state(document, folder)))
    if urls.name_of(url) == saved_datasets.DATASET_DICT and "splits" in document:
        files = saved_datasets.files_by_split(storage, document, folder)
        listing = Listing.of([shard for of_split in files.values() for shard in of_split])
        return Manifest(listing, {split: set(of_split) for split, of_split in files.items()})
    # open_clip maps each shard's name to its count.
    if document and (urls.name_of(url) == "sizes.json" or all(map(mentions_shard, document))):
        return Manifest(_counted_listing(folder, list(document), list(document.values()), url))
    return None


def _refuse_samples(entries: list[Any]) -> None:
    """Refuse a list that holds the samples themselves, as a text corpus does."""
    first_entries = entries[:_INSPECTED_ENTRIES]
    names = [entry for entry in first_entries if isinstance(entry, str)]
    if entries and not names and not any(map(_is_shard_entry, first_entries)):
        raise ValueError(ONE_JSON_ARRAY)
    if any(map(_is_sentence, names)) and not any(map(mentions_shard, names)):
        raise ValueError(
            "it holds plain text, and is no list of shards. Convert it to JSON Lines, with an "
            "object on each line"
        )


def _is_shard_entry(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    return "nsamples" in entry or mentions_shard(str(entry.get("url")))


def _is_sentence(line: str) -> bool:
    first_word, space, _ = line.partition(" ")
    return bool(space) and "/" not in first_word


def _checked(value: Any, expected: type[T], what: str, kind: str) -> T:
    """Return the `value` if it has the `expected` type. `what` it is goes into the error."""
    if not isinstance(value, expected):
        raise ValueError(f"invalid {kind}: {what} must be {_TYPE_NAMES[expected]}")
    return value


def _required(mapping: dict[str, Any], key: str, expected: type[T], kind: str) -> T:
    if key not in mapping:
        raise ValueError(f"invalid {kind}: `{key}` is missing")
    return _checked(mapping[key], expected, f"`{key}`", kind)


def _resolve_names(folder: str, names: list[str]) -> list[str]:
    """Return the URLs of the files that a manifest in `folder` names."""
    # There may be millions of names, so they are searched as one text, with one on each line.
    try:
        text = "\n" + "\n".join(names) + "\n"
    except TypeError:
        raise ValueError("the name of each shard must be a string") from None
    if "pipe:" in text or "::" in text:
        _refuse_commands(names)
    has_absolute_names = "\n/" in text or "://" in text
    may_have_dot_folders = "./" in text or ".\n" in text
    if urls.is_http(folder) or has_absolute_names or may_have_dot_folders:
        return [urls.join(folder, name) for name in names]
    return [f"{folder}/{name}" for name in names]


def _refuse_commands(names: list[str]) -> None:
    """Refuse commands and fsspec chains. A manifest is data, and may name only files."""
    for name in names:
        is_command = re.match(r"\s*(\w+://)*pipe:", name)
        is_chain = "::" in name and not urls.is_http(name)
        if is_command or is_chain:
            raise ValueError(
                f"it holds {redact_url(name.lstrip())!r}. Commands and chains work only in a "
                "config or in code"
            )


def _checked_counts(values: list[Any], names: list[str]) -> list[int]:
    """Return the `values` as counts. If one is none, the error gives its shard's name."""
    all_ints = set(map(type, values)) == {int}
    if all_ints and min(values) >= 0 and max(values) < MOST_SAMPLES:
        return values
    return list(map(sample_count, values, names))


def _counted_listing(folder: str, names: list[str], counts: list[Any], url: str) -> Listing:
    if len(names) != len(counts):
        raise ValueError(f"it lists {len(names)} shards but {len(counts)} counts")
    shards = _resolve_names(folder, names)
    return Listing.of(shards, _checked_counts(counts, names), Origin(redact_url(url)))


def _shard_list(entries: list[Any], folder: str, url: str, kind: str) -> Listing:
    """Parse a list of names, or of wids' entries: ``{"url": ..., "nsamples": ...}``."""
    if all(isinstance(entry, str) for entry in entries):
        names = [name for entry in entries for name in expand_braces(entry)]
        return Listing.of(_resolve_names(folder, names))
    try:
        names = [entry["url"] for entry in entries]
        counts = [entry["nsamples"] for entry in entries]
    except KeyError as error:
        hint = ". If its entries are samples, set format: jsonl" if kind == _PLAIN_LIST else ""
        raise ValueError(f"invalid {kind}: a shard has no `{error.args[0]}`{hint}") from None
    except TypeError:
        raise ValueError(
            f"invalid {kind}: each shard must be a mapping with `url` and `nsamples`"
        ) from None
    listing = _counted_listing(folder, names, counts, url)
    if all("filesize" in entry for entry in entries):
        sizes = [entry["filesize"] for entry in entries]
        listing.rows["length"] = _checked_counts(sizes, listing.urls)
    return listing


def _wids(storage: Storage, dataset: Any, folder: str, url: str, depth: int = 0) -> Listing:
    """Return the shards of a wids dataset's `shardlist`, its `source_url` and its `datasets`."""
    if depth > _MAX_WIDS_DEPTH:
        raise ValueError(f"invalid {_WIDS}: its datasets include each other")
    _checked(dataset, dict, "each dataset", _WIDS)
    if "choose" in dataset:
        raise ValueError(
            "one of its datasets has `choose`, which takes shards at random. List the shards "
            "instead"
        )
    if dataset.get("base"):
        base = _required(dataset, "base", str, _WIDS)
        [folder] = _resolve_names(folder, [base.rstrip("/")])
        if folder.endswith(SUFFIXES):  # `base` may be the address of a manifest
            folder = urls.folder_of(folder)

    entries = _checked(dataset.get("shardlist", []), list, "`shardlist`", _WIDS)
    listings = [_shard_list(entries, folder, url, _WIDS)]
    if "source_url" in dataset:
        [source] = _resolve_names(folder, [_required(dataset, "source_url", str, _WIDS)])
        included = parse_file(storage, storage.read(source), urls.name_of(source))
        listings.append(_wids(storage, included, urls.folder_of(source), source, depth + 1))
    for inner in _checked(dataset.get("datasets", []), list, "`datasets`", _WIDS):
        listings.append(_wids(storage, inner, folder, url, depth + 1))
    return Listing.joined(listings) if len(listings) > 1 else listings[0]


def _is_timm(document: dict[str, Any]) -> bool:
    splits = document.get("splits")
    if not isinstance(splits, dict):
        return False
    return any(isinstance(split, dict) and "filenames" in split for split in splits.values())


def _timm(splits: dict[str, Any], url: str) -> Manifest:
    listings = {}
    for name, split in splits.items():
        _checked(split, dict, f"the split `{printable(name)}`", _TIMM)
        if isinstance(split.get("filenames"), str):
            files = expand_braces(split["filenames"])
        else:
            files = _required(split, "filenames", list, _TIMM)
        counts = _required(split, "shard_lengths", list, _TIMM)
        listings[name] = _counted_listing(urls.folder_of(url), files, counts, url)

    # Splits may share a shard, which is then listed once.
    whole = Listing.joined(list(listings.values()))
    first_positions = _first_positions(whole.urls)
    is_first = [first_positions[shard] == position for position, shard in enumerate(whole.urls)]
    shards_by_split = {name: set(listing.urls) for name, listing in listings.items()}
    return Manifest(whole.only(is_first), shards_by_split)


def _energon(storage: Storage, document: dict[str, Any], url: str) -> Manifest:
    """Parse Energon's counts, and the split file that lies beside them."""
    counts = _required(document, "shard_counts", dict, _ENERGON)
    meta_folder = urls.folder_of(url)
    root = urls.folder_of(meta_folder)
    manifest = Manifest(_counted_listing(root, list(counts), list(counts.values()), url))
    for name in ("split.yaml", "split.json"):
        split_url = f"{meta_folder}/{name}"
        data = storage.find(split_url, decides_samples=True)
        if data is not None:
            with parse_errors(split_url, UnreadableSplits):
                _add_energon_splits(manifest, parse_file(storage, data, name), root)
            return manifest
    manifest.splits_error = f"{redact_url(meta_folder)} has no split.yaml"
    return manifest


def _add_energon_splits(manifest: Manifest, document: Any, root: str) -> None:
    """Record the splits of a split file in the `manifest`, and what that file excludes."""
    _checked(document, dict, "its top level", _ENERGON_SPLITS)
    for split, patterns in _required(document, "split_parts", dict, _ENERGON_SPLITS).items():
        names = _expand_energon_patterns(patterns, f"the split `{printable(split)}`")
        manifest.splits[split] = set(_resolve_names(root, names))

    for excluded in _expand_energon_patterns(document.get("exclude"), "`exclude`"):
        name, key = _split_shard_and_key(excluded)
        [shard] = _resolve_names(root, [name])
        if key:
            manifest.listing.excluded.setdefault(shard, set()).add(key)
        else:
            manifest.excluded_shards.add(shard)


def _expand_energon_patterns(patterns: Any, what: str) -> list[str]:
    names = []
    for pattern in _checked(patterns or [], list, what, _ENERGON_SPLITS):
        names += expand_braces(_checked(pattern, str, f"each entry of {what}", _ENERGON_SPLITS))
    return names


def _split_shard_and_key(excluded: str) -> tuple[str, str]:
    """Split ``a/0.tar/key`` into the shard and the key. With no key, a whole shard is meant."""
    parts = excluded.split("/")
    for end, part in enumerate(parts, 1):
        if is_shard(part):
            return "/".join(parts[:end]), "/".join(parts[end:])
    return excluded, ""
