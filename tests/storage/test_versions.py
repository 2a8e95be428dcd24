"""A reader keeps to one version of a shard, also if the new one has the same size and the same headers."""

import itertools
import os
import pickle
import shutil

import fsspec
import pytest

import shardmix
from shardmix.config.storage import StorageConfig
from shardmix.config.storage_options import StorageOptions
from shardmix.read import open_files
from shardmix.storage import versions
from shardmix.storage.backend import Reply
from shardmix.storage.storage import Storage
from tests.support import clouds
from tests.support.data import all_keys, everything, flat, index, write_subset
from tests.support.server import Server

SIZE = 40_000
LONG_AGO = "Wed, 21 Oct 2015 07:28:00 GMT"
AIOHTTP = {"client_kwargs": {}}


def replace(path, data):
    """As a copy does that keeps no date. The clock may not have moved since the first version was written."""
    written = path.stat().st_mtime_ns + 10**9
    path.with_suffix(".new").write_bytes(data)
    os.utime(path.with_suffix(".new"), ns=(written, written))
    path.with_suffix(".new").replace(path)


def storage_for(url, options=(), **config):
    return Storage(StorageOptions.for_shards(dict(options), [url]), StorageConfig(**config))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/a.tar").write_bytes(b"o" * SIZE)
    return tmp_path / "b/a.tar"


def places(server):
    azure = f"AccountName=tests;AccountKey=ZHVtbXk=;BlobEndpoint={server.url}/tests"
    return {
        "http": (f"{server.url}/b/a.tar", {}),
        "aiohttp": (f"{server.url}/b/a.tar", AIOHTTP),
        "no tag": (f"{server.url}/b/a.tar", {}),
        "s3": ("s3://b/a.tar", {"endpoint_url": server.url}),
        "s3 by the sdk": ("s3://b/a.tar", {"endpoint_url": server.url, "config_kwargs": {"proxies": {}}}),
        "gcs": ("gs://b/b/a.tar", {"endpoint_url": server.url, "token": "anon", "project": "tests"}),
        "azure": ("az://c/b/a.tar", {"connection_string": azure}),
        "fsspec": (f"dir://a.tar::file://{server.root}/b", {}),
        "local": (f"{server.root}/b/a.tar", {}),
    }


@pytest.mark.parametrize("cached", [False, True], ids=["direct", "cached"])
@pytest.mark.parametrize(
    "kind", ["http", "aiohttp", "no tag", "s3", "s3 by the sdk", "gcs", "azure", "fsspec", "local"]
)
@pytest.mark.filterwarnings("ignore:.*gives no ETag")
def test_no_backend_splices_two_versions(file, tmp_path, cache, kind, cached):
    with Server(tmp_path, handler={"gcs": clouds.Gcs, "azure": clouds.Azure}.get(kind)).running() as server:
        if kind == "no tag":
            server.version_headers = lambda stat: {}
        url, options = places(server)[kind]
        config = {"cache": {"max_bytes": "1MB", "dir": cache}} if cached else {}
        storage = storage_for(url, options, **config)
        assert storage.read_range(url, 0, 1000) + storage.read_range(url, 9000, 10_000) == b"o" * 2000
        replace(file, b"n" * SIZE)
        with pytest.raises(shardmix.DataError, match="replaced while it was being read"):
            storage.read_range(url, 20_000, 21_000)
        assert storage_for(url, options, **config).read_range(url, 0, SIZE) == b"n" * SIZE


def test_a_new_tag_is_enough_where_the_bytes_that_were_read_have_stayed(server, file):
    url = f"{server.url}/b/a.tar"
    storage = storage_for(url)
    storage.read_range(url, 0, 1000)
    replace(file, b"o" * (SIZE - 1) + b"n")
    with pytest.raises(shardmix.DataError, match="replaced"):
        storage.read_range(url, 1000, SIZE)


def test_first_replies_that_overtake_each_other_are_one_version(monkeypatch):
    version, reply, range_checksum = versions.RemoteVersion(), Reply(0, 4, 8), versions.range_checksum
    reply.tag = "1"

    def overtaken(start, data):
        monkeypatch.setattr(versions, "range_checksum", range_checksum)
        version.confirm(reply, 4, b"rest", request=None)
        return range_checksum(start, data)

    monkeypatch.setattr(versions, "range_checksum", overtaken)
    version.confirm(reply, 0, b"head", request=None)
    assert version.first_tag == "1"


def test_a_file_without_a_tag_is_stamped_by_its_bytes(server, file):
    server.version_headers = lambda stat: {}
    url = f"{server.url}/b/a.tar"
    before = storage_for(url).stat(url)
    assert storage_for(url).stat(url) == before
    replace(file, b"n" * SIZE)
    assert storage_for(url).stat(url) != before


@pytest.mark.parametrize("options", [{}, AIOHTTP], ids=["built-in", "aiohttp"])
@pytest.mark.parametrize("letter", [b"o", b"n"], ids=["in step", "out of step"])
def test_mirrors_may_have_their_own_tags_but_not_their_own_bytes(server, file, tmp_path, options, letter):
    shutil.copytree(tmp_path / "b", tmp_path / "copy/b")
    replace(tmp_path / "copy/b/a.tar", letter * SIZE)
    with Server(tmp_path).running() as first, Server(tmp_path / "copy").running() as second:
        mirrors = itertools.cycle([first, second])
        server.redirects = lambda request: (302, next(mirrors).url + request.path)
        url = f"{server.url}/b/a.tar"
        storage = storage_for(url, options | {"headers": {"X-Key": "hush"}})
        parts = (storage.read_range(url, start, start + 10_000) for start in range(0, SIZE, 10_000))
        if letter == b"o":
            assert b"".join(parts) == b"o" * SIZE
            assert len(second.requests) == 3  # one of them for the comparison
        else:
            with pytest.raises(shardmix.DataError, match="replaced"):
                b"".join(parts)
    assert not any("x-key" in request.headers for request in second.requests)


def test_machines_behind_one_address_may_have_their_own_tags(server, file):
    tags, url = itertools.cycle("abc"), f"{server.url}/b/a.tar"
    server.version_headers = lambda stat: {"ETag": next(tags), "Last_Modified": LONG_AGO}
    storage = storage_for(url)
    assert b"".join(storage.read_range(url, start, start + 5000) for start in range(0, SIZE, 5000)) == b"o" * SIZE


def write_version(folder, word, shards=1):
    """Shards that differ from those of another word in their contents alone."""
    return write_subset(folder, "a", [12] * shards, lambda key, number: {"txt": word * 100_000})


@pytest.mark.parametrize("way", ["in place", "reopened"])
def test_a_local_shard_that_is_replaced_under_its_reader(tmp_path, monkeypatch, way):
    monkeypatch.setattr(open_files, "descriptor_allowance", lambda: 2 if way == "reopened" else 100)
    shards = write_version(tmp_path / "old", b"old", 4)
    write_version(tmp_path / "new", b"new", 4)
    batches = iter(shardmix.Mixer({"a": shards}, 12, stop="once"))
    seen = {text[:3] for text in next(batches)["txt"]}
    for path in (tmp_path / "old").iterdir():
        (replace if way == "reopened" else type(path).write_bytes)(path, (tmp_path / "new" / path.name).read_bytes())
    with pytest.raises(shardmix.DataError, match="replaced while it was being read"):
        for batch in batches:
            seen |= {text[:3] for text in batch["txt"]}
    assert seen == {b"old"}


class TestTheHub:
    @pytest.fixture(autouse=True)
    def hub(self, tmp_path):
        write_subset(tmp_path, "a", [6])
        with Server(tmp_path, handler=clouds.Hub).running() as self.server, Server(tmp_path).running() as cdn:
            self.server.cdn, cdn.query = cdn, "Signature=1"
            yield

    def mix(self):
        options = {"endpoint": self.server.url, "token": "secret"}
        subset = shardmix.Subset("hf://datasets/org/data/*.tar", storage_options=options)
        return shardmix.Mixer({"a": subset, "b": subset}, 3, stop="once")

    def test_a_mix_and_its_workers_stay_at_the_commit_that_it_was_built_at(self, tmp_path):
        mix = self.mix()
        assert sum(request.path.endswith("/org/data") for request in self.server.requests) == 1
        write_subset(tmp_path, "a", [9])
        self.server.cdn.query = "Signature=2"
        forked = shardmix.Loader(mix, num_workers=1, multiprocessing_context="fork")
        for reader in (mix, forked, pickle.loads(pickle.dumps(mix))):  # a spawned worker gets the last
            assert sorted(flat(reader)) == sorted(2 * all_keys("a", 6))
        assert sorted(flat(self.mix())) == sorted(2 * all_keys("a", 9))

    def test_an_address_is_signed_for_no_range(self):
        flat(self.mix())
        resolves = [request for request in self.server.requests if "/resolve/" in request.path and request.is_for_shard]
        assert ["range" in request.headers for request in resolves] == [False]


@pytest.mark.parametrize("options", [{}, {"config_kwargs": {"proxies": {}}}], ids=["signed", "sdk"])
def test_a_version_of_an_s3_object_is_read_and_not_the_latest(tmp_path, options):
    def answer(handler):
        if "versionId=v1" in handler.path:
            handler.path = handler.path.replace("/b/", "/v1/")

    write_subset(tmp_path / "v1", "a", [3])
    index(write_subset(tmp_path / "b", "a", [30]))
    with clouds.scripted(answer)(tmp_path) as server:
        options = options | {"endpoint_url": server.url}
        shards, out = "s3://b/a-000.tar?versionId=v1", str(tmp_path / "index")
        assert everything(shards, storage_options=options) == all_keys("a", 3)
        index(shards, out=out, options=options)
        assert everything(shards, storage_options=options, index=out) == all_keys("a", 3)


def test_a_version_that_a_filesystem_would_ignore_is_refused():
    fsspec.filesystem("memory").pipe("/versions/a.tar", b"")
    with pytest.raises(shardmix.ConfigError, match="version_aware"):
        everything("memory://versions/a.tar?generation=1")
