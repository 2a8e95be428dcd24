"""Filesystems whose open files read ahead, as the Hub's does, fetch no more than `stats()` says."""

import json
import os
from urllib.parse import parse_qs, unquote

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

import shardmix
from tests.support.data import all_keys, flat, index, padded, write_subset
from tests.support.server import Handler, Server

pytestmark = pytest.mark.quick

REPOSITORY = "datasets/someone/data"
both_accesses = pytest.mark.parametrize("access", ["seek", "sequential"])


def epoch(root, access, **options):
    """Reads the shards in small ranges, and returns the bytes that `stats()` counts for the epoch."""
    subset = shardmix.Subset(root + "/a-{000..001}.tar", access=access, storage_options=options)
    loader = shardmix.Loader(shardmix.Mixer({"a": subset}, 10, stop="down", buffer_bytes="2MiB", shuffle_window=20))
    assert sorted(flat(loader)) == all_keys("a", 300)
    stats = loader.stats()
    assert stats["requests"] > 10
    return stats["setup_bytes_fetched"] + stats["bytes_fetched"]


def write_shards(folder):
    index(write_subset(folder, "a", [150, 150], padded(5000)))
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


class ReadingAhead(fsspec.AbstractFileSystem):
    """Local files behind fsspec's usual buffered file. `fetched` takes the length of each range."""

    protocol, root_marker, fetched = "ahead", "/", []

    def info(self, path, **_):
        return {"name": path, "size": os.path.getsize(path), "type": "file"}

    def _open(self, path, mode="rb", **options):
        return ReadingAheadFile(self, path, mode, **options)


class ReadingAheadFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        with open(self.path, "rb") as file:
            data = os.pread(file.fileno(), end - start, start)
        self.fs.fetched.append(len(data))
        return data


@both_accesses
def test_a_buffered_filesystem_fetches_what_stats_says(tmp_path, access):
    stored = write_shards(tmp_path)
    fsspec.register_implementation("ahead", ReadingAhead)
    ReadingAhead.fetched.clear()
    counted = epoch(f"ahead://{tmp_path}", access)
    assert 0.9 * stored < sum(ReadingAhead.fetched) <= counted < 2 * stored


class Hub(Handler):
    """The little of the Hub's API that reading a dataset takes. Files are under resolve/main."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if not path.startswith("/api/"):
            return super().do_GET()
        _, tree, folder = path.partition("/tree/main")
        folder = self.files / unquote(folder).lstrip("/")
        if not tree:
            self.send_json({"id": "someone/data"})
        elif folder.is_dir():
            self.send_json([self.entry(path) for path in folder.iterdir()])
        else:
            self.reply(404, X_Error_Code="EntryNotFound")

    def do_POST(self):
        names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.send_json([self.entry(self.files / name) for name in names if (self.files / name).exists()])

    @property
    def files(self):
        return self.server.root / REPOSITORY / "resolve/main"

    def entry(self, path):
        kind = "directory" if path.is_dir() else "file"
        return {"type": kind, "path": str(path.relative_to(self.files)), "size": path.stat().st_size, "oid": "0" * 40}

    def send_json(self, document):
        body = json.dumps(document).encode()
        self.reply(200, len(body), Content_Type="application/json")
        self.wfile.write(body)


@both_accesses
def test_the_hubs_filesystem_fetches_what_stats_says(tmp_path, monkeypatch, access):
    constants = pytest.importorskip("huggingface_hub.constants")
    stored = write_shards(tmp_path / REPOSITORY / "resolve/main/train")
    with Server(tmp_path, handler=Hub).running() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        counted = epoch(f"hf://{REPOSITORY}/train", access, endpoint=server.url, token=False)
    assert 0.9 * stored < server.bytes_sent() <= counted < 2 * stored
