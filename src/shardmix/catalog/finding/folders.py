"""Decides which files of a folder, a glob or an index are a subset's shards."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardmix.catalog import shared_index
from shardmix.catalog.finding import saved_datasets, token_files
from shardmix.catalog.finding.patterns import escape_folder
from shardmix.catalog.row_paths import root_depth
from shardmix.errors import ConfigError
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import FORMATS, format_in_name, format_of, is_json, is_shard
from shardmix.formats.tokens.format import TokenFormat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.text import printable, to_text
from shardmix.util.urls import redact_url

_TAR = FORMATS["tar"]
_JSONL = FORMATS["jsonl"]
_ARROW = FORMATS["arrow"]

# A leftover is a hidden file or folder, or one that Spark, Hadoop, Hive, Delta, img2dataset or
# shardmix keeps beside the data.
_LEFTOVER = re.compile(
    r"\..*"
    r"|_(temporary|tmp|task_tmp|SUCCESS|(common_)?metadata|started|committed)([._].*)?"
    r"|_(delta_log|change_data|spark_metadata|symlink_format_manifest|impala_insert_staging)"
    rf"|__magic.*|__MACOSX|{shared_index.FOLDER}"
)
# The names of JSON files that usually describe a dataset, and hold no samples.
_DESCRIPTION = re.compile(
    r"_.*"
    r"|(.*[._-])?(stats|infos?|index|config|schema|manifest|croissant)\.json"
    r"|(sizes|shardindex|state|dataset_dict|features|meta|metadata|tokenizer|vocab)\.json"
)
_SUFFIX = re.compile(r"(_stats\.json|(\.tar)?\.\w+(\.(gz|zstd?|xz|bz2))?)$")
_SPARK_JSON = re.compile(r"part-.*\.json")
# A file or folder whose name starts with an underscore, unless it is a partition such as _day=1.
_UNDERSCORE_NAME = re.compile(r"(^|/)_[^/=]*(/|$)")

# How many .json files are opened to see whether they are JSON Lines, and how much of each is read.
_SNIFFED_FILES = 8
_SNIFFED_BYTES = 2**16


def common_folder(files: Sequence[str]) -> str:
    """Return the deepest folder that holds all the `files`."""
    # What the first and the last in sorted order share, all share.
    first = tuple(min(files).split("/"))
    last = tuple(max(files).split("/"))
    return "/".join(first[: root_depth([first, last])])


def is_leftover(name: str) -> bool:
    """Tell whether a file or folder is hidden, or is one that a tool keeps beside the data."""
    return bool(_LEFTOVER.fullmatch(name))


def without_leftovers(files: Sequence[str], folder: str, pattern: str = "") -> list[str]:
    """Drop the files that are leftovers, or lie in one.

    Args:
        files: The URLs of files below `folder`.
        folder: What the user wrote, and so is never taken for a leftover.
        pattern: The glob that follows `folder`. A leftover that it spells out is kept.
    """
    spelled_out = [name for name in pattern.split("/") if name.startswith(("_", "."))]

    def is_left_out(name: str) -> bool:
        if not is_leftover(name):
            return False
        return not any(fnmatch.fnmatchcase(name, wanted) for wanted in spelled_out)

    kept = []
    for url in files:
        path = url[len(folder) :]
        may_be_leftover = "/_" in path or "/." in path  # a quick test, for millions of files
        if not may_be_leftover or not any(map(is_left_out, path.split("/"))):
            kept.append(url)
    return kept


def matched_files(storage: Storage, folder: str, pattern: str) -> list[str]:
    """Return the files that a `pattern` matches below `folder`, without leftovers.

    Spark names a folder of parts like one file. So a folder that ``*.parquet`` matches stands for
    the parts in it.
    """

    def list_parts(parts_folder: str) -> list[str]:
        inside = storage.glob(f"{escape_folder(parts_folder)}/**/*")
        inside = without_leftovers(inside, parts_folder)
        return shards_among(storage, inside, format_of([parts_folder]), parts_folder)

    matches = storage.glob_with_folders(f"{escape_folder(folder)}/{pattern}")
    matches = without_leftovers(matches, folder, pattern)
    files = [url for url in matches if not url.endswith("/")]
    # ``data/*`` asks for one level only, and ``**`` has matched the parts already.
    if pattern.endswith("*") or "**" in pattern:
        return files
    folders = [url.removesuffix("/") for url in matches if url.endswith("/")]
    named_like_files = [url for url in folders if is_shard(url) or is_json(url)]
    parts = storage.side_by_side(list_parts, named_like_files, "Listing folders")
    return sorted(itertools.chain(files, *parts))


def shards_among(
    storage: Storage, files: Sequence[str], wanted_format: ShardFormat | None, address: str
) -> list[str]:
    """Return those of the `files` that are shards.

    Args:
        storage: Reads the start of .json files, whose name does not tell what they are.
        files: The URLs to choose from.
        wanted_format: The `format` setting. Without it, the files must have only one format.
        address: The folder or glob that the files came from, for error messages.
    """
    if wanted_format is None:
        shards = _shards_of_only_format(storage, _without_tar_metadata(files), address)
        return shards or token_files.megatron_files_among(files)
    if isinstance(wanted_format, TokenFormat):
        return token_files.candidates_among(files, wanted_format, address)
    if wanted_format is _JSONL:
        return _json_lines_shards(storage, files, address)
    return [url for url in files if format_in_name(url) is wanted_format]


def _shards_of_only_format(storage: Storage, files: Sequence[str], address: str) -> list[str]:
    by_format: dict[ShardFormat, list[str]] = {}
    for url in files:
        if shard_format := format_in_name(url):
            by_format.setdefault(shard_format, []).append(url)

    json_files = list(filter(is_json, files))
    if len(by_format) > 1 or any(_SPARK_JSON.fullmatch(urls.name_of(url)) for url in json_files):
        _drop_stray_arrow_files(storage, by_format)
    has_other_format = any(shard_format is not _JSONL for shard_format in by_format)
    json_shards = _sniff_json_lines(storage, json_files, strict=has_other_format)
    if json_shards:
        if _JSONL in by_format:
            raise _two_suffixes_error(address, json_shards[0], by_format[_JSONL][0])
        by_format[_JSONL] = json_shards
    _refuse_several_formats(by_format, address)

    for url in json_shards:
        if not _SPARK_JSON.fullmatch(urls.name_of(url)):
            raise ConfigError(
                f"{redact_url(url)} looks like JSON Lines, but many other files end in .json too. "
                f"If the .json files in {redact_url(address)} are the shards, set format: jsonl"
            )
    return next(iter(by_format.values()), [])


def _json_lines_shards(storage: Storage, files: Sequence[str], address: str) -> list[str]:
    """Return the shards under ``format: jsonl``: the .jsonl files, or else the .json files."""
    jsonl_files = [url for url in files if format_in_name(url) is _JSONL]
    json_files = list(filter(is_json, files))
    if jsonl_files:
        json_shards = _sniff_json_lines(storage, json_files, strict=False)
        if json_shards:
            raise _two_suffixes_error(address, json_shards[0], jsonl_files[0])
        return jsonl_files
    # A file that is named like a description is left out, unless its contents say otherwise.
    descriptions = list(filter(_is_named_like_description, json_files))
    left_out = set(descriptions) - set(_sniff_json_lines(storage, descriptions, strict=False))
    return [url for url in json_files if url not in left_out]


def shards_among_index_entries(
    storage: Storage, entries: Sequence[str], wanted_format: ShardFormat | None, address: str
) -> list[str]:
    """Do as `shards_among` for the entries of an index, which are shards whatever their suffix."""
    if wanted_format:
        return [url for url in entries if format_in_name(url) in (wanted_format, None)]
    by_format: dict[ShardFormat, list[str]] = {}
    for url in _without_tar_metadata(entries):
        by_format.setdefault(format_of([url]), []).append(url)
    if len(by_format) > 1:
        _drop_stray_arrow_files(storage, by_format)
    _refuse_several_formats(by_format, address)
    return next(iter(by_format.values()), [])


def _drop_stray_arrow_files(storage: Storage, by_format: dict[ShardFormat, list[str]]) -> None:
    """Drop the Arrow files that lie beside another format, unless they are a saved dataset.

    They are usually caches or tables of metadata.
    """
    if _ARROW in by_format and not saved_datasets.has_saved_dataset(storage, by_format[_ARROW]):
        del by_format[_ARROW]


def _refuse_several_formats(by_format: Mapping[ShardFormat, Sequence[str]], address: str) -> None:
    if len(by_format) <= 1:
        return
    examples = [f"{kind.name} ({redact_url(shards[0])})" for kind, shards in by_format.items()]
    choices = [f"format: {kind.name}" for kind in by_format]
    raise ConfigError(
        f"{redact_url(address)} has files of several formats: {' and '.join(examples)}. "
        f"Set {' or '.join(choices)}. To read all, make a subset of each format"
    )


def _without_tar_metadata(files: Sequence[str]) -> list[str]:
    """Drop the files that are named after a tar, as img2dataset's 0.parquet is after 0.tar."""
    tars = {url for url in files if format_in_name(url) is _TAR}
    if not tars or len(tars) == len(files):
        return list(files)
    tar_stems = set(map(_without_suffix, tars))
    return [url for url in files if url in tars or _without_suffix(url) not in tar_stems]


def _without_suffix(url: str) -> str:
    return _SUFFIX.sub("", urls.unsigned(url))


def _is_named_like_description(url: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(urls.name_of(url)))


def _sniff_json_lines(storage: Storage, json_files: Sequence[str], strict: bool) -> list[str]:
    """Return those .json files that seem to be JSON Lines.

    One file is read for all whose names differ only in numbers. Spark's parts need no reading.

    Args:
        storage: Reads the start of the files.
        json_files: The URLs to choose from.
        strict: Whether shards of another format lie beside them, so that they more likely describe
            those. Then a file needs two lines, and a name unlike ``dataset_info.json``. Otherwise
            either of the two is enough.
    """
    found = []
    by_name_without_numbers = defaultdict(list)
    for url in json_files:
        name = urls.name_of(url)
        if _SPARK_JSON.fullmatch(name):
            found.append(url)
        elif not (strict and _is_named_like_description(url)):
            by_name_without_numbers[re.sub(r"\d+", "", name)].append(url)

    groups = sorted(by_name_without_numbers.values(), key=len, reverse=True)
    for group in groups[:_SNIFFED_FILES]:
        head = storage.find(group[0], _SNIFFED_BYTES) or b""
        needs_two_lines = strict or _is_named_like_description(group[0])
        if _starts_like_json_lines(head, needs_two_lines):
            found += group
    return sorted(found)


def _starts_like_json_lines(head: bytes, needs_two_lines: bool) -> bool:
    first_line, newline, rest = to_text(head, "replace").lstrip().partition("\n")
    if not first_line.startswith("{"):
        return False
    if needs_two_lines and not rest.strip():
        return False
    if newline:
        return first_line.rstrip().endswith("}")
    return len(head) == _SNIFFED_BYTES  # the line goes on beyond what was read


def _two_suffixes_error(address: str, json_file: str, jsonl_file: str) -> ConfigError:
    name = urls.name_of(jsonl_file)
    suffix_length = max(len(suffix) for suffix in _JSONL.suffixes if name.lower().endswith(suffix))
    suffix = name[-suffix_length:]
    pattern = redact_url(address if address.endswith("*") else f"{address}/**/*")
    return ConfigError(
        f"{redact_url(address)} has {suffix} files, and also .json files that seem to have that "
        f'format, such as {redact_url(json_file)}. Set shards: ["{pattern}{suffix}", '
        f'"{pattern}.json"] to read both, or only one of these'
    )


def refuse_two_levels(folder: str, shards: Sequence[str]) -> None:
    """Refuse a folder that has shards both in it and in subfolders.

    Those in subfolders are often old, or belong to a join.
    """
    paths = [url[len(folder) + 1 :] for url in shards]
    nested = [path for path in paths if "/" in path]
    if 0 < len(nested) < len(paths):
        shown = redact_url(folder)
        raise ConfigError(
            f"the folder {shown} has shards both in it and below it, such as "
            f'{printable(nested[0])}. Set shards: "{shown}/*" for those in it, or '
            f'shards: "{shown}/**/*" for all'
        )


def refuse_underscore_names(folder: str, shards: Sequence[str]) -> None:
    """Refuse a folder in which some shards, but not all, have a path like ``_old/0.parquet``.

    Spark skips those and other programs do not, so it is unclear what the user expects.
    """
    paths = [url[len(folder) + 1 :] for url in shards]
    underscored = [path for path in paths if "_" in path and _UNDERSCORE_NAME.search(path)]
    if 0 < len(underscored) < len(paths):
        shown = redact_url(folder)
        raise ConfigError(
            f"the folder {shown} has {printable(underscored[0])}, and Spark and pyarrow skip names "
            f'that start with _. Set shards: "{shown}/**/*" to read it too, or name the others by '
            "a pattern with [!_]*"
        )
