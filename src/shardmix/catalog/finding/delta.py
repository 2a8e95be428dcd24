"""Replays the log of a Delta table, to learn which Parquet files make up its present version."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from shardmix.catalog.finding.manifests import reading
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.extras import require_extra
from shardmix.util.text import first_few

LOG = "_delta_log"
ENTRY_POINTS = (f"{LOG}/{0:020}.json", f"{LOG}/_last_checkpoint")  # every log has one of them

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(
    r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet"
)  # with its number of files
_CHECKPOINT_COLUMNS = ["add.path", "add.deletionVector", "metaData", "protocol", "sidecar"]
_NEWEST_READER = 3
# These change nothing in how a file is read, or else are refused below where the table really uses them.
_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}


class Unreadable(Exception):
    """The table's rows are not simply those of its present files. The message follows the words "a Delta table"."""


def present_paths(storage: Storage, log: Sequence[str]) -> list[str]:
    """Return the paths of the present files below the table's folder. `log` has the addresses of the log's files."""
    has_deletions: dict[str, bool] = {}  # for each present file
    metadata: dict[str, Any] = {}
    protocol: dict[str, Any] = {}
    needed = _files_to_replay(log)
    for url, data in zip(needed, storage.side_by_side(storage.read, needed, "Reading a Delta log")):
        with reading(url):
            actions = list(_actions(url, data))
            for action in actions:  # a commit may remove a file and add it anew, in either order
                if action.get("remove"):
                    has_deletions.pop(unquote(action["remove"]["path"]), None)
            for action in actions:
                if action.get("sidecar"):
                    raise Unreadable("with V2 checkpoints")
                if action.get("add"):
                    has_deletions[unquote(action["add"]["path"])] = bool(
                        action["add"].get("deletionVector")
                    )
                metadata = action.get("metaData") or metadata
                protocol = action.get("protocol") or protocol
    if any(has_deletions.values()):
        raise Unreadable("with deletion vectors")
    with reading(urls.folder_of(log[0])):
        _refuse_other_layouts(list(has_deletions), metadata, protocol)
    return list(has_deletions)


def _files_to_replay(log: Sequence[str]) -> list[str]:
    """Return the newest whole checkpoint and the commits after it."""
    commits: dict[int, str] = {}
    checkpoints: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    for url in log:
        if commit := _COMMIT.fullmatch(urls.name_of(url)):
            commits[int(commit[1])] = url
        elif checkpoint := _CHECKPOINT.fullmatch(urls.name_of(url)):
            checkpoints[int(checkpoint[1]), int(checkpoint[2] or 1)].append(url)
    whole = {
        version: files for (version, parts), files in checkpoints.items() if len(files) == parts
    }
    start = max(whole, default=-1)
    later = sorted(version for version in commits if version > start)
    if later != list(range(start + 1, start + 1 + len(later))) or not (whole or later):
        raise Unreadable("whose log has gaps or V2 checkpoints")
    return [*whole.get(start, ()), *(commits[version] for version in later)]


def _actions(url: str, data: bytes) -> Iterator[dict[str, Any]]:
    if url.endswith(".json"):
        yield from (json.loads(line) for line in data.splitlines() if line.strip())
        return
    require_extra("parquet", "Parquet", "pyarrow.parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        yield from (
            pq.ParquetFile(pa.BufferReader(data))
            .read(_CHECKPOINT_COLUMNS, use_threads=False)
            .to_pylist()
        )
    except (OSError, pa.ArrowException):
        raise ValueError("the checkpoint is damaged. Copy it again") from None


def _refuse_other_layouts(
    paths: list[str], metadata: dict[str, Any], protocol: dict[str, Any]
) -> None:
    if unknown := set(protocol.get("readerFeatures") or ()) - _KNOWN_FEATURES:
        raise Unreadable(f"with the feature {first_few(sorted(unknown))}")
    if protocol.get("minReaderVersion", 1) > _NEWEST_READER:
        raise Unreadable("of a newer protocol")
    if dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none") != "none":
        raise Unreadable("with column mapping")
    if any(path.startswith(("/", "../")) or ":/" in path for path in paths):
        raise Unreadable("with files outside its folder")
    for column in metadata.get("partitionColumns") or ():
        if not all(f"/{column}=" in f"/{unquote(path)}" for path in paths):
            raise Unreadable("whose partitions are not in its folders' names")
