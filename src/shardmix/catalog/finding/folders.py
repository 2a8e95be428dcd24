"""Decides which of the files that a folder, a glob or an index has are a subset's shards."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardmix.catalog.finding.patterns import escaped
from shardmix.catalog.indexing import shared_index
from shardmix.errors import ConfigError
from shardmix.formats.base import ShardFormat
from shardmix.formats.registry import FORMATS, format_in_name, format_of, is_json, is_shard
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.text import printable, to_text
from shardmix.util.urls import redact_url

_TAR, _JSONL = FORMATS["tar"], FORMATS["jsonl"]
# Hidden files and folders, and what Spark, Hadoop, Hive, Delta, img2dataset and shardmix keep beside the data.
_LEFTOVER = re.compile(
    r"\..*|_(temporary|tmp|task_tmp|SUCCESS|(common_)?metadata|started|committed)([._].*)?|__magic.*|__MACOSX"
    rf"|_(delta_log|change_data|spark_metadata|symlink_format_manifest|impala_insert_staging)|{shared_index.FOLDER}"
)
_DESCRIPTION = re.compile(
    r"_.*|(.*[._-])?(stats|infos?|index|config|schema|manifest|croissant)\.json"
    r"|(sizes|shardindex|state|dataset_dict|features|meta|metadata|tokenizer|vocab)\.json"
)
_ENDING = re.compile(r"(_stats\.json|(\.tar)?\.\w+(\.(gz|zstd?|xz|bz2))?)$")
_SPARK_JSON = re.compile(r"part-.*\.json")
_SNIFFED_FILES, _SNIFFED_BYTES = 8, 2**16


def common_folder(addresses: Sequence[str]) -> str:
    """Return the deepest folder that holds all of some files."""
    pairs = zip(min(addresses).split("/")[:-1], max(addresses).split("/")[:-1])
    return "/".join(name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def without_leftovers(files: Sequence[str], folder: str, pattern: str = "") -> list[str]:
    """Drop what is hidden or unfinished below `folder`, unless the `pattern` that follows the folder spells it out."""
    spelt_out = [name for name in pattern.split("/") if name.startswith(("_", "."))]

    def is_leftover(name: str) -> bool:
        return bool(_LEFTOVER.fullmatch(name)) and not any(
            fnmatch.fnmatchcase(name, other) for other in spelt_out
        )

    kept = []
    for url in files:
        path = url[len(folder) :]
        if ("/_" not in path and "/." not in path) or not any(map(is_leftover, path.split("/"))):
            kept.append(url)
    return kept


def matched_files(storage: Storage, folder: str, pattern: str) -> list[str]:
    """Return the files that a `pattern` matches below `folder`, without leftovers.

    Spark names a folder of parts like one file. So a folder that ``*.parquet`` matches stands for the parts in it.
    """

    def parts_in(named_folder: str) -> list[str]:
        inside = without_leftovers(storage.glob(f"{escaped(named_folder)}/**/*"), named_folder)
        return shards_among(storage, inside, format_of([named_folder]), named_folder)

    matches = without_leftovers(
        storage.glob_with_folders(f"{escaped(folder)}/{pattern}"), folder, pattern
    )
    files = [url for url in matches if not url.endswith("/")]
    if (
        pattern.endswith("*") or "**" in pattern
    ):  # the first asks for one level, and the second has the parts already
        return files
    folders = [url.removesuffix("/") for url in matches if url.endswith("/")]
    named_like_files = [url for url in folders if is_shard(url) or is_json(url)]
    parts = storage.side_by_side(parts_in, named_like_files, "Listing folders")
    return sorted(itertools.chain(files, *parts))


def shards_among(
    storage: Storage, files: Sequence[str], wanted: ShardFormat | None, place: str
) -> list[str]:
    """Return the files of the `wanted` format, or else of the only one. `place` is the folder or the pattern."""
    if wanted not in (None, _JSONL):
        return [url for url in files if format_in_name(url) is wanted]
    candidates = files if wanted else _without_metadata(files)
    found: dict[ShardFormat, list[str]] = {}
    for url in candidates:
        if (shard_format := format_in_name(url)) and wanted in (None, shard_format):
            found.setdefault(shard_format, []).append(url)

    plain_json = list(filter(is_json, candidates))
    if wanted and not found:
        descriptions = list(filter(_is_description, plain_json))
        no_rows = set(descriptions).difference(
            _json_lines_among(storage, descriptions, among_lines=True)
        )
        return [url for url in plain_json if url not in no_rows]
    lines = _json_lines_among(storage, plain_json, among_lines=found.keys() <= {_JSONL})
    if lines and _JSONL in found:
        raise ConfigError(_both_endings(place, lines[0], found[_JSONL][0]))
    if lines:
        found[_JSONL] = lines
    _refuse_several_formats(found, place)
    for url in lines:
        if not _SPARK_JSON.fullmatch(urls.name_of(url)):
            raise ConfigError(
                f"{redact_url(url)} looks like JSON Lines, but many other files end in .json too. If the .json files "
                f"in {redact_url(place)} are the shards, set format: jsonl"
            )
    return next(iter(found.values()), [])


def shards_of_an_index(entries: Sequence[str], wanted: ShardFormat | None, place: str) -> list[str]:
    """Like `shards_among` for the entries of an index, which are all shards whatever their names end in."""
    if wanted:
        return [url for url in entries if format_in_name(url) in (wanted, None)]
    shards = _without_metadata(entries)
    found: dict[ShardFormat, list[str]] = {}
    for url in shards:
        found.setdefault(format_of([url]), []).append(url)
    _refuse_several_formats(found, place)
    return shards


def _refuse_several_formats(found: Mapping[ShardFormat, Sequence[str]], place: str) -> None:
    if len(found) > 1:
        examples = " and ".join(
            f"{kind.name} ({redact_url(shards[0])})" for kind, shards in found.items()
        )
        choices = " or ".join(f"format: {kind.name}" for kind in found)
        raise ConfigError(
            f"{redact_url(place)} has files of several formats: {examples}. Set {choices}. To read all, make a "
            "subset of each format"
        )


def _without_metadata(files: Sequence[str]) -> list[str]:
    """Drop what describes a tar under the tar's own name, as img2dataset's 0.parquet and 0_stats.json do for 0.tar."""
    tars = {url for url in files if format_in_name(url) is _TAR}
    stems = (
        {_ENDING.sub("", urls.unsigned(url)) for url in tars} if len(tars) < len(files) else set()
    )
    if not stems:
        return list(files)
    return [url for url in files if url in tars or _ENDING.sub("", urls.unsigned(url)) not in stems]


def _is_description(url: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(urls.name_of(url)))


def _json_lines_among(storage: Storage, files: Sequence[str], among_lines: bool) -> list[str]:
    """Return those of some .json files that seem to hold rows. One file stands for all that differ only in numbers.

    A description of the dataset may be one line too. So a single line counts only `among_lines`, which is where no
    other format is, and not under a name such as ``dataset_info.json``.
    """
    found = []
    alike = defaultdict(list)
    for url in files:
        if _SPARK_JSON.fullmatch(urls.name_of(url)):
            found.append(url)
        elif among_lines or not _is_description(url):
            alike[re.sub(r"\d+", "", urls.name_of(url))].append(url)
    for group in sorted(alike.values(), key=len, reverse=True)[:_SNIFFED_FILES]:
        head = storage.find(group[0], _SNIFFED_BYTES) or b""
        first_line, line_end, rest = to_text(head, "replace").lstrip().partition("\n")
        is_whole_line = bool(line_end) and first_line.rstrip().endswith("}")
        is_long_line = not line_end and len(head) == _SNIFFED_BYTES
        one_line_counts = among_lines and not _is_description(group[0])
        if (
            first_line.startswith("{")
            and (is_whole_line or is_long_line)
            and (rest.strip() or one_line_counts)
        ):
            found += group
    return sorted(found)


def _both_endings(place: str, plain: str, other: str) -> str:
    start = redact_url(place if place.endswith("*") else f"{place}/**/*")
    name = urls.name_of(other)
    ending = name[
        -max(len(suffix) for suffix in _JSONL.suffixes if name.lower().endswith(suffix)) :
    ]
    return (
        f"{redact_url(place)} has {ending} files, and also .json files that seem to have that format, such as "
        f'{redact_url(plain)}. Set shards: ["{start}{ending}", "{start}.json"] to read both, or only one of these'
    )


def refuse_two_levels(folder: str, shards: Sequence[str]) -> None:
    """Refuse a folder that has shards both in it and below it, since those below are often old or belong to a join."""
    below = [url for url in shards if "/" in url[len(folder) + 1 :]]
    if below and len(below) < len(shards):
        shown = redact_url(folder)
        raise ConfigError(
            f"the folder {shown} has shards both in it and below it, such as {printable(below[0][len(folder) + 1 :])}. "
            f'Set shards: "{shown}/*" for those in it, or shards: "{shown}/**/*" for all'
        )


def refuse_underscores(folder: str, shards: Sequence[str]) -> None:
    """Refuse rows of which only some have a path such as ``_old/0.parquet``. Spark skips those, and others do not."""
    paths = [url[len(folder) + 1 :] for url in shards]
    marked = [path for path in paths if "_" in path and re.search(r"(^|/)_[^/=]*(/|$)", path)]
    if marked and len(marked) < len(paths):
        shown = redact_url(folder)
        raise ConfigError(
            f"the folder {shown} has {printable(marked[0])}, and Spark and pyarrow take a name that starts with _ for "
            f'no data. Set shards: "{shown}/**/*" to read it too, or name the others by a pattern with [!_]*'
        )
