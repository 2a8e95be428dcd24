"""Faults, signatures, costs and the disk cache, against a server that we control."""

import contextlib
import fcntl
import gzip
import json
import os
import subprocess
import sys
import threading
import time

import fsspec
import pytest

import shardmix
from shardmix.catalog.shared_index import entry_name
from shardmix.config.storage import StorageConfig
from shardmix.storage import cache as disk
from shardmix.storage.storage import Storage
from tests.support.data import all_keys, everything, flat, index, keys_of, usual_fields, write_subset
from tests.support.server import FAULTS

QUICK = {"timeout": 0.3, "backoff": 0.005, "retries": 12}


def with_blob(key, number):
    return usual_fields(key, number) | {"bin": bytes(40_000)}


@pytest.mark.parametrize("kind", ["seek", "sequential", "gzip", "s3"])
def test_one_request_in_five_failing_changes_no_batch(server, tmp_path, kind):
    write_subset(tmp_path / "data", "a", [15] * 40)
    for path in (tmp_path / "data").iterdir() if kind == "gzip" else ():
        path.write_bytes(gzip.compress(path.read_bytes()))
    index(tmp_path / "data")
    root, options = ("s3://data", {"endpoint_url": server.url}) if kind == "s3" else (server.url + "/data", None)

    def loader(root, options=None):
        access = "sequential" if kind == "sequential" else None
        subset = shardmix.Subset(root + "/a-{000..039}.tar", access=access, storage_options=options)
        return shardmix.Loader(shardmix.Mixer({"a": subset}, 16, network=QUICK, on_error="substitute"), num_workers=2)

    server.fault_rate = 0.2
    remote = loader(root, options)
    assert keys_of(remote) == keys_of(loader(str(tmp_path / "data")))
    assert len(set(server.injected)) >= len(FAULTS) - 1
    assert remote.stats()["retries"] > 0
    assert remote.stats()["substitutions"] == 0


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_retry_goes_on_from_the_byte_reached(server, tmp_path, fault):
    index(write_subset(tmp_path, "a", [40]))
    mix = shardmix.Mixer({"a": server.url + "/a-000.tar"}, 40, shuffle=False, network=QUICK)
    server.log.clear()
    server.fault_rate, server.faults = 0.6, [fault]
    assert flat(mix) == all_keys("a", 40)
    log = server.shard_log()
    assert len(log) > 1
    assert all(start + length == following for (_, start, length), (_, following, _) in zip(log, log[1:]))  # noqa: RUF007


@pytest.mark.parametrize(
    ("status", "kind", "message", "retries"),
    [
        (403, shardmix.StorageError, r"access denied \(HTTP 403\)", 0),
        (404, shardmix.DataError, r"not found \(HTTP 404\)", 0),
        (503, shardmix.StorageError, r"unavailable \(HTTP 503\); gave up after 3 tries", 2),
    ],
)
def test_statuses_are_told_apart_and_only_missing_data_is_substituted(server, tmp_path, status, kind, message, retries):
    index(write_subset(tmp_path, "a", [5, 5]))
    server.status["a-001.tar"] = status
    settings = {"network": QUICK | {"retries": 2}, "on_error": "substitute" if status != 404 else "raise"}
    with pytest.raises(kind, match=rf"subset 's', shard http.*a-001\.tar: .*{message}"):
        everything(server.url + "/a-{000..001}.tar", settings)


def test_a_failing_server_does_not_pass_for_an_absent_index(server, tmp_path):
    index(write_subset(tmp_path, "a", [5]))
    server.status["index.json"] = 503
    with pytest.raises(shardmix.StorageError, match=r"index\.json.*503"):
        everything(server.url + "/a-000.tar", {"network": QUICK | {"retries": 1}})


def test_signed_urls_stay_intact_and_out_of_messages(server, tmp_path):
    write_subset(tmp_path, "a", [5, 5])
    server.query = "Signature=hunter2%2B%2f%7E==&Policy=a,b~*"
    shards = server.url + "/a-{000..001}.tar?" + server.query
    assert everything(shards) == all_keys("a", 10)
    index(shards, out=str(tmp_path / "index"))
    assert "hunter2" not in (tmp_path / "index/index.json").read_text()
    loader = shardmix.Loader(shardmix.Mixer({"a": shardmix.Subset(shards, index=tmp_path / "index")}))
    server.query = "expired"
    with pytest.raises(shardmix.StorageError, match="403") as caught:
        list(loader)
    assert "hunter2" not in f"{caught.value} {json.dumps(loader.state_dict())} {loader.dataset.plan()}"


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_a_server_that_ignores_range_gives_the_right_samples(server, tmp_path, access, recwarn):
    index(write_subset(tmp_path, "a", [200, 200]))
    server.ranges = False

    def batches(root):
        subset = shardmix.Subset(root + "/a-{000..001}.tar", access=access)
        return keys_of(shardmix.Loader(shardmix.Mixer({"a": subset}, 8, buffer_bytes="1MiB"), num_workers=2))

    assert batches(server.url) == batches(str(tmp_path))
    assert sum("ignores Range" in str(warning.message) for warning in recwarn) == (access == "seek")


def test_an_index_is_found_without_a_listing(server, tmp_path):
    index(write_subset(tmp_path / "d", "a", [3, 4]))
    for shards in ("/d/*.tar", "/d", "/d/", "/d/_shardmix/index.json"):
        assert everything(server.url + shards, {"limits": {"auto_index_bytes": 1}}) == all_keys("a", 7)
    with pytest.raises(shardmix.ConfigError, match="matches nothing"):
        everything([server.url + "/d/a*.tar", server.url + "/d/b*.tar"])
    with pytest.raises(shardmix.ConfigError, match="HTTP cannot list"):
        everything(server.url + "/*.tar")


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_bytes_are_fetched_once_and_a_small_buffer_keeps_the_order(server, tmp_path, access):
    index(write_subset(tmp_path, "a", [60] * 8, with_blob))

    def epoch(**settings):
        server.log.clear()
        subset = shardmix.Subset(server.url + "/a-{000..007}.tar", access=access)
        return keys_of(shardmix.Mixer({"a": subset}, 8, stop="down", shuffle_window=240, **settings))

    expected, stored = epoch(), sum(path.stat().st_size for path in tmp_path.glob("*.tar"))
    assert sum(length for *_, length in server.shard_log()) < (1.02 if access == "seek" else 1.3) * stored
    assert epoch(buffer_bytes="2MiB") == expected


def test_fields_that_are_not_picked_are_not_fetched(server, tmp_path):
    index(write_subset(tmp_path, "a", [50], with_blob))
    mix = shardmix.Mixer({"a": server.url + "/a-000.tar"}, 10, fields=["txt", "cls"])
    server.log.clear()
    assert sorted(flat(mix)) == all_keys("a", 50)
    assert sum(length for *_, length in server.shard_log()) < 50 * 4000


def test_a_subset_may_span_local_and_remote_shards(server, tmp_path):
    write_subset(tmp_path, "a", [9, 9])
    assert everything([tmp_path / "a-000.tar", server.url + "/a-001.tar"]) == all_keys("a", 18)


def test_any_fsspec_filesystem(tmp_path):
    write_subset(tmp_path, "a", [3, 4])
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}/", recursive=True)
    index(f"memory://{tmp_path.name}")
    assert everything(f"memory://{tmp_path.name}/a-*.tar") == all_keys("a", 7)
    subprocess.run([sys.executable, "-m", "zipfile", "-c", "all.zip", "a-000.tar"], cwd=tmp_path, check=True)
    assert everything(f"zip://a-000.tar::{tmp_path}/all.zip") == all_keys("a", 3)


@pytest.mark.parametrize(("protocol", "module", "extra"), [("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")])
def test_a_missing_backend_names_its_extra(protocol, module, extra):
    """In a new process, where no part of the package has been imported yet."""
    code = f"import sys; sys.modules[{module!r}] = None; from shardmix.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "index", f"{protocol}://bucket/a.tar"], capture_output=True, text=True
    )
    assert (done.returncode, f"shardmix[{extra}]" in done.stderr) == (1, True), done.stderr


class TestDiskCache:
    @pytest.fixture(autouse=True)
    def data(self, server, tmp_path):
        index(write_subset(tmp_path, "a", [40, 40], with_blob))
        self.server, self.folder = server, tmp_path / "cached"

    def epoch(self, max_bytes="1GB"):
        """The bytes of shards that an epoch with two workers fetches."""
        self.server.log.clear()
        mix = shardmix.Mixer({"a": self.server.url}, 8, cache={"dir": self.folder, "max_bytes": max_bytes})
        assert sorted(flat(shardmix.Loader(mix, num_workers=2))) == all_keys("a", 80)
        return sum(length for *_, length in self.server.shard_log() if length > 1)

    def test_a_second_epoch_fetches_nothing(self):
        assert self.epoch() > 3_000_000
        assert self.epoch() == 0

    def test_the_limit_holds(self):
        self.epoch("1.5MB")
        assert 0 < sum(path.stat().st_size for path in self.folder.glob("*.piece")) <= 1_500_000

    def test_nobody_can_count_the_pieces_while_a_counted_record_is_unwritten(self, monkeypatch):
        could_count = []

        def try_to_count(path, record):
            with open(self.folder / "used") as counter, contextlib.suppress(BlockingIOError):
                could_count.append(False)
                fcntl.flock(counter, fcntl.LOCK_EX | fcntl.LOCK_NB)
                could_count.append(True)

        monkeypatch.setattr("shardmix.storage.cache.append", try_to_count)
        list(shardmix.Mixer({"a": self.server.url}, 8, cache={"dir": self.folder, "max_bytes": "1GB"}))
        assert could_count and not any(could_count)

    def test_damaged_pieces_are_fetched_again(self):
        self.epoch()
        for number, path in enumerate(self.folder.glob("*.piece")):
            path.write_bytes(path.read_bytes()[:100] if number % 2 else path.read_bytes().replace(b"text", b"TEXT"))
        (self.folder / "used").write_text("")
        assert self.epoch() > 0
        assert self.epoch() == 0

    def test_a_replaced_shard_is_not_served_from_it(self, tmp_path):
        self.epoch()
        os.utime(tmp_path / "a-000.tar", (1, 1))
        assert self.epoch() > 0

    def test_a_full_disk_leaves_no_entry_and_stops_nothing(self, monkeypatch):
        real = disk.append

        def on_a_full_disk(path, record):
            with one_at_a_time:
                os.symlink("/dev/full", path)
                real(path, record)

        one_at_a_time = threading.Lock()
        monkeypatch.setattr(disk, "append", on_a_full_disk)
        with pytest.warns(shardmix.ShardmixWarning, match="No space left"):
            self.epoch()
        assert not list(self.folder.glob("*.piece"))


def test_a_query_that_names_the_file_keeps_shards_apart():
    storage = Storage({}, StorageConfig())
    first, resigned, other = (f"http://host/get?file={name}.tar&token={token}" for name, token in ["a1", "a2", "b1"])
    assert storage.identity(first) == storage.identity(resigned) != storage.identity(other)
    assert entry_name(first, False) == entry_name(resigned, False) != entry_name(other, False)


def test_closing_does_not_wait_for_a_stalled_server(server, tmp_path):
    index(write_subset(tmp_path, "a", [40, 40]))
    server.fault_rate, server.faults, server.faulty, server.stall = 1, ["stall"], "a-001.tar", 1000
    of_other_tests = set(threading.enumerate())
    batches = iter(shardmix.Mixer({"a": server.url}, 4, shuffle=False, network={"timeout": 1000}))
    next(batches)
    while not server.injected:
        time.sleep(0.01)
    del batches
    assert not [thread for thread in set(threading.enumerate()) - of_other_tests if thread.name.startswith("shardmix")]
