"""Files that list shards: our index, plain lists, and those of wids, timm, open_clip and Energon."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardmix.catalog.finding.patterns import braces
from shardmix.catalog.indexing import shared_index
from shardmix.catalog.listing import Listing, Origin
from shardmix.config.text import parse
from shardmix.config.values import MOST_SAMPLES, sample_count
from shardmix.errors import ConfigError, DataError, ShardmixError, errors_at
from shardmix.formats.compression import without_encoding
from shardmix.formats.registry import is_shard, mentions_shard
from shardmix.formats.signatures import ONE_JSON_ARRAY, ONE_JSON_OBJECT
from shardmix.storage.base import AccessDenied
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.text import printable, to_text
from shardmix.util.urls import redact_url

_TEXT_LISTS = (".txt", ".lst", ".list")
_DEEPEST = 8  # manifests within manifests
SUFFIXES = (".json", ".yaml", ".yml", *_TEXT_LISTS)
_ENERGON = ".nv-meta"
AT_ROOT = (
    f"{_ENERGON}/.info.json",
    f"{_ENERGON}/.info.yaml",
    "_info.json",
    "info.json",
)  # may be above the shards
BESIDE = ("sizes.json", "shardindex.json")


class _UnusableSplits(DataError):
    """Energon's split file is there but cannot be read. Going on without it would train on validation data."""


@dataclass
class Manifest:
    """One file's shards. Several subsets may share it, so none changes it."""

    listing: Listing
    splits: dict[str, set[str]] = field(default_factory=dict)  # the shards of each
    barred: set[str] = field(default_factory=set)  # shards that belong to no split at all
    lost_splits: str = ""  # what is wrong, if the dataset may have splits that cannot be read

    @functools.cached_property
    def names(self) -> list[str]:
        return list(map(common_name, self.listing.urls))

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        """Each shard's first place in the listing, by its `common_name`."""
        return {name: number for number, name in reversed(list(enumerate(self.names)))}

    @functools.cached_property
    def names_of_splits(self) -> dict[str, set[str]]:
        return {split: set(map(common_name, shards)) for split, shards in self.splits.items()}


def common_name(url: str) -> str:
    """What two spellings of one shard's address have in common."""
    return shared_index.entry_name(url, beside=False)


@contextlib.contextmanager
def reading(url: str, kind: type[DataError] = DataError) -> Iterator[None]:
    """Whatever is wrong with a file's layout becomes an error that names it."""
    with errors_at(redact_url(url)):
        try:
            yield
        except ShardmixError:
            raise
        except ValueError as error:
            raise kind(printable(error)) from None
        except KeyError as error:
            raise kind(f"the key {printable(error)} is missing") from None
        except (TypeError, AttributeError, IndexError, OverflowError):
            raise kind("it does not have the layout that its name or keys promise") from None


def _counts(values: list[Any], names: list[str]) -> list[int]:
    clean = set(map(type, values)) == {int} and 0 <= min(values) <= max(values) < MOST_SAMPLES
    return values if clean else list(map(sample_count, values, names))


@contextlib.contextmanager
def passed_over(storage: Storage, topic: str) -> Iterator[None]:
    """Go on without another tool's counts or offsets if they are unusable. That costs only time, so it is a warning."""
    try:
        yield
    except (DataError, ConfigError) as error:
        _warn_of_unusable(storage, topic, error)


def _warn_of_unusable(storage: Storage, topic: str, error: Exception) -> None:
    storage.monitor.warn(
        f"unusable {topic}", f"{error}. Going on without that file, which may take longer"
    )


def root_of(url: str) -> str:
    """Return the folder of the dataset that one of the files `AT_ROOT` describes."""
    return urls.folder_of(url).removesuffix(f"/{_ENERGON}")


def find(storage: Storage, url: str) -> Manifest | None:
    """The manifest at an address where one may be. If it is unusable but may hold splits, it only says that."""
    is_at_root = url.endswith(AT_ROOT)
    try:
        data = storage.find(url, decides_samples=is_at_root)
    except AccessDenied as error:
        if not urls.is_local(url):
            raise
        return Manifest(Listing.of([]), lost_splits=str(error))
    if data is None:
        return None
    is_ours = shared_index.FORMAT.encode() in data[:100]  # a page of the server may stand there too
    if url.endswith(shared_index.AT_FOLDER) and is_ours:
        return load(storage, url, data)
    try:
        return load(storage, url, data, required=False)
    except _UnusableSplits:
        raise
    except (DataError, ConfigError) as error:
        if is_at_root and _may_hold_splits(storage, url, data):
            return Manifest(Listing.of([]), lost_splits=str(error))
        if urls.name_of(url) != "info.json":  # many tools write a file of that name
            _warn_of_unusable(storage, url, error)
    return None


def _may_hold_splits(storage: Storage, url: str, data: bytes) -> bool:
    """Return whether an unusable file may be a damaged one of Energon or timm."""
    name = urls.name_of(url)
    if "splits" in to_text(data, "replace") and name.endswith("info.json"):
        return True
    if name == "info.json":
        return False
    if name == "_info.json":
        with contextlib.suppress(ValueError, DataError):
            return "splits" in str(
                parse_file(storage, data, name)
            )  # otherwise it is whole, and some other tool's
    # Some servers answer with a page of their own for every file that they lack.
    return not urls.is_http(url) or storage.find(f"{url}.absent", 1) is None


def load(storage: Storage, url: str, data: bytes, required: bool = True) -> Manifest | None:
    """Read a manifest of any known layout. Others are an error, but for an ``info.json`` that is not `required`."""
    folder, name = urls.folder_of(url), urls.name_of(url)
    with reading(url):
        try:
            document = parse_file(storage, data, name)
        except ValueError as error:
            if required and "Extra data" in str(error):
                raise ValueError(
                    f"{error}. If it is JSON Lines and no manifest, set format: jsonl"
                ) from None
            if required and isinstance(error, UnicodeError):
                raise ValueError(
                    "it is neither a list of shards nor UTF-8 or UTF-16 text"
                ) from None
            raise
        if required and isinstance(document, list):
            _refuse_samples(document)
            return Manifest(_plain_list(document, folder, url))
        keys = document if isinstance(document, dict) else {}
        if shared_index.is_index(document):
            listing = shared_index.decode(document, url)
            listing.urls = _addresses(urls.folder_of(folder), listing.urls)
            return Manifest(listing)
        if "shardlist" in keys or ("wids_version" in keys and "datasets" in keys):
            return Manifest(_wids(storage, document, folder, url))
        if "shard_counts" in keys:
            return _energon(storage, document["shard_counts"], url)
        if isinstance(keys.get("splits"), dict) and any(
            isinstance(split, dict) and "filenames" in split for split in keys["splits"].values()
        ):
            return _timm(document["splits"], url)
        if keys and (name == "sizes.json" or all(map(mentions_shard, keys))):
            return Manifest(_listing(folder, list(keys), list(keys.values()), url))
        problem = "it is not a manifest of shardmix, wids, timm, open_clip or Energon"
        if required and name.lower().endswith(".json"):
            raise ValueError(
                f"{problem}. If it is JSON Lines, set format: jsonl. Otherwise {ONE_JSON_OBJECT}"
            )
        if required or name != "info.json":
            raise ValueError(problem)
    return None


def _refuse_samples(entries: list[Any]) -> None:
    """Say so if a file holds the samples themselves, as LLaVA's JSON or a corpus of plain text does."""
    names = [entry for entry in entries[:100] if isinstance(entry, str)]
    if (
        entries
        and not names
        and not any(isinstance(entry, dict) and _is_shard_entry(entry) for entry in entries[:100])
    ):
        raise ValueError(ONE_JSON_ARRAY)
    has_sentences = any(" " in name and "/" not in name.split(" ")[0] for name in names)
    if has_sentences and not any(map(mentions_shard, names)):
        raise ValueError(
            "it holds plain text, and is no list of shards. Convert it to JSON Lines, with an object on each line"
        )


def _is_shard_entry(entry: dict[str, Any]) -> bool:
    return "nsamples" in entry or mentions_shard(str(entry.get("url")))


def is_manifest(document: Any) -> bool:
    """Tells a manifest from a config, which has the same file endings."""
    if not isinstance(document, dict) or "subsets" in document:
        return isinstance(document, list)
    return any(
        key in ("shardlist", "wids_version", "shard_counts", "splits", "format")
        or mentions_shard(key)
        for key in document
    )


def _addresses(folder: str, names: list[str]) -> list[str]:
    """A manifest is data. It may name files, but no command and no chain of filesystems."""
    text = "\n" + "\n".join(names)
    if "pipe:" in text or "::" in text:
        for name in names:
            if re.match(r"\s*(\w+://)*pipe:", name) or ("::" in name and not urls.is_http(name)):
                raise ValueError(
                    f"it holds {redact_url(name.lstrip())!r}. Commands and chains work only in a config or in code"
                )
    if not (
        urls.is_http(folder)
        or "\n/" in text
        or "://" in text
        or "./" in text
        or ".\n" in text + "\n"
    ):
        return [f"{folder}/{name}" for name in names]  # the usual case, and there may be millions
    return [urls.join(folder, name) for name in names]


def _listing(folder: str, names: list[str], counts: list[Any], url: str) -> Listing:
    if len(names) != len(counts):
        raise ValueError(f"it lists {len(names)} shards but {len(counts)} counts")
    return Listing.of(_addresses(folder, names), _counts(counts, names), Origin(redact_url(url)))


def parse_file(storage: Storage, data: bytes, name: str) -> Any:
    """The document in a manifest's file. A text list has a shard on each line, and may have comments."""
    data = without_encoding(data, storage.limits.decompressed_bytes)
    if not name.lower().endswith(_TEXT_LISTS):
        return parse(data, name)
    return [
        line
        for line in map(str.strip, to_text(data).splitlines())
        if line and not line.startswith("#")
    ]


def _plain_list(entries: list[Any], folder: str, url: str) -> Listing:
    """Addresses, or else the entries of wids' `shardlist`."""
    if all(isinstance(entry, str) for entry in entries):
        return Listing.of(_addresses(folder, [name for entry in entries for name in braces(entry)]))
    listing = _listing(
        folder, [shard["url"] for shard in entries], [shard["nsamples"] for shard in entries], url
    )
    if all("filesize" in shard for shard in entries):
        listing.rows["length"] = _counts([shard["filesize"] for shard in entries], listing.urls)
    return listing


def _wids(
    storage: Storage, document: dict[str, Any], folder: str, url: str, depth: int = 0
) -> Listing:
    """Its own shards, and then those of its `datasets`, which stand in it or in files of their own."""
    if depth > _DEEPEST:
        raise ValueError("its datasets include each other")
    if "choose" in document:
        raise ValueError(
            "one of its datasets has `choose`, which takes shards at random. List the shards instead"
        )
    if base := document.get("base"):
        [folder] = _addresses(folder, [base.rstrip("/")])
        folder = urls.folder_of(folder) if folder.endswith(SUFFIXES) else folder
    listings = [_plain_list(document.get("shardlist", []), folder, url)]
    if "source_url" in document:
        [source] = _addresses(folder, [document["source_url"]])
        other = parse_file(storage, storage.read(source), urls.name_of(source))
        listings.append(_wids(storage, other, urls.folder_of(source), source, depth + 1))
    listings += [
        _wids(storage, part, folder, url, depth + 1) for part in document.get("datasets", ())
    ]
    return Listing.joined(listings) if len(listings) > 1 else listings[0]


def _timm(splits: dict[str, Any], url: str) -> Manifest:
    listings = {}
    for name, split in splits.items():
        files = split["filenames"]
        files = braces(files) if isinstance(files, str) else files
        listings[name] = _listing(urls.folder_of(url), files, split["shard_lengths"], url)
    members = {name: set(listing.urls) for name, listing in listings.items()}
    whole = Listing.joined(list(listings.values()))
    first = {
        shard: number for number, shard in reversed(list(enumerate(whole.urls)))
    }  # splits may share shards
    return Manifest(
        whole.only([first[shard] == number for number, shard in enumerate(whole.urls)]), members
    )


def _energon(storage: Storage, counts: dict[str, Any], url: str) -> Manifest:
    meta = urls.folder_of(url)
    root = urls.folder_of(meta)
    manifest = Manifest(_listing(root, list(counts), list(counts.values()), url))
    for name in ("split.yaml", "split.json"):
        data = storage.find(f"{meta}/{name}", decides_samples=True)
        if data is None:
            continue
        with reading(f"{meta}/{name}", _UnusableSplits):
            document = parse_file(storage, data, name)
            for split, patterns in document["split_parts"].items():
                manifest.splits[split] = set(
                    _addresses(root, [n for p in patterns or () for n in braces(p)])
                )
            for excluded in (
                n for pattern in document.get("exclude") or () for n in braces(pattern)
            ):
                shard, key = _shard_and_key(excluded)
                [address] = _addresses(root, [shard])
                if key:
                    manifest.listing.excluded.setdefault(address, set()).add(key)
                else:
                    manifest.barred.add(address)
        return manifest
    manifest.lost_splits = f"{redact_url(meta)} has no split.yaml"
    return manifest


def _shard_and_key(excluded: str) -> tuple[str, str]:
    """Energon excludes a whole shard by its path, and one sample by its key below that path."""
    parts = excluded.split("/")
    end = next((number for number, part in enumerate(parts, 1) if is_shard(part)), len(parts))
    return "/".join(parts[:end]), "/".join(parts[end:])
