"""Replays the log of a Delta table, to learn which Parquet files make up its current version."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from shardmix.catalog.finding.metadata_files import parse_errors
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.extras import require_extra
from shardmix.util.text import first_few

LOG_FOLDER = "_delta_log"
# Every log has one of these files.
ENTRY_POINTS = (f"{LOG_FOLDER}/{0:020}.json", f"{LOG_FOLDER}/_last_checkpoint")

_COMMIT = re.compile(r"(?P<version>\d{20})\.json")
_CHECKPOINT = re.compile(r"(?P<version>\d{20})\.checkpoint(\.\d{10}\.(?P<parts>\d{10}))?\.parquet")
_V2_CHECKPOINT = re.compile(r"\d{20}\.checkpoint\.[0-9a-f-]{36}\.(json|parquet)")
_CHECKPOINT_COLUMNS = ["add.path", "add.deletionVector", "metaData", "protocol", "sidecar"]
_MAX_READER_VERSION = 3
# Each of these either does not change how a file is read, or is refused where a table uses it.
_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}


class UnsupportedTable(Exception):
    """The table's rows are not simply those of its current files.

    The message continues the words "a Delta table", as in "with deletion vectors".
    """


def current_paths(storage: Storage, log_files: Sequence[str]) -> list[str]:
    """Return the paths of a table's current files, relative to its folder."""
    has_deletion_vector: dict[str, bool] = {}  # by the path of each current file
    metadata: dict[str, Any] = {}
    protocol: dict[str, Any] = {}
    needed = _files_to_replay(log_files)
    contents = storage.side_by_side(storage.read, needed, "Reading a Delta log")
    for url, data in zip(needed, contents):
        with parse_errors(url):
            actions = _parse_commit(data) if url.endswith(".json") else _parse_checkpoint(data)
            # Removals come first. A commit may remove a file and add it again, in either order.
            for action in actions:
                if removed := action.get("remove"):
                    has_deletion_vector.pop(unquote(removed["path"]), None)
            for action in actions:
                if action.get("sidecar"):
                    raise UnsupportedTable("with V2 checkpoints")
                if added := action.get("add"):
                    has_deletion_vector[unquote(added["path"])] = bool(added.get("deletionVector"))
                metadata = action.get("metaData") or metadata
                protocol = action.get("protocol") or protocol

    if any(has_deletion_vector.values()):
        raise UnsupportedTable("with deletion vectors")
    paths = list(has_deletion_vector)
    with parse_errors(urls.folder_of(log_files[0])):
        _refuse_unsupported(paths, metadata, protocol)
    return paths


def _files_to_replay(log_files: Sequence[str]) -> list[str]:
    """Return the files of the newest complete checkpoint, and the commits after it."""
    commits: dict[int, str] = {}
    checkpoints: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    for url in log_files:
        name = urls.name_of(url)
        if commit := _COMMIT.fullmatch(name):
            commits[int(commit["version"])] = url
        elif checkpoint := _CHECKPOINT.fullmatch(name):
            parts = int(checkpoint["parts"] or 1)
            checkpoints[int(checkpoint["version"]), parts].append(url)

    complete = {
        version: files for (version, parts), files in checkpoints.items() if len(files) == parts
    }
    checkpoint_version = max(complete, default=-1)
    later = sorted(version for version in commits if version > checkpoint_version)
    has_gaps = bool(later) and later[-1] - checkpoint_version != len(later)
    if has_gaps or not (complete or later):
        if any(_V2_CHECKPOINT.fullmatch(urls.name_of(url)) for url in log_files):
            raise UnsupportedTable("with V2 checkpoints")
        raise UnsupportedTable("whose log has gaps")
    return complete.get(checkpoint_version, []) + [commits[version] for version in later]


def _parse_commit(data: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in data.splitlines() if line.strip()]


def _parse_checkpoint(data: bytes) -> list[dict[str, Any]]:
    require_extra("parquet", "Parquet", "pyarrow.parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        checkpoint = pq.ParquetFile(pa.BufferReader(data))
        return checkpoint.read(_CHECKPOINT_COLUMNS, use_threads=False).to_pylist()
    except (OSError, pa.ArrowException):
        raise ValueError("the checkpoint is corrupt. Copy it again") from None


def _refuse_unsupported(
    paths: list[str], metadata: dict[str, Any], protocol: dict[str, Any]
) -> None:
    unknown_features = set(protocol.get("readerFeatures") or ()) - _KNOWN_FEATURES
    if unknown_features:
        raise UnsupportedTable(f"with the feature {first_few(sorted(unknown_features))}")
    if protocol.get("minReaderVersion", 1) > _MAX_READER_VERSION:
        raise UnsupportedTable("of a newer protocol")
    # This is a mapping in a commit, and a list of pairs in a checkpoint.
    configuration = dict(metadata.get("configuration") or {})
    if configuration.get("delta.columnMapping.mode", "none") != "none":
        raise UnsupportedTable("with column mapping")
    if any(path.startswith(("/", "../")) or ":/" in path for path in paths):
        raise UnsupportedTable("with files outside its folder")
    for column in metadata.get("partitionColumns") or ():
        if not all(f"/{column}=" in f"/{unquote(path)}" for path in paths):
            raise UnsupportedTable("whose partition values are not in the names of its folders")
