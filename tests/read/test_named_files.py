"""The setting `files`: rows that name loose files, locally and remotely."""

import io
import os
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from shardmix import ConfigError, DataError, Loader, Mixer, Subset
from shardmix.catalog.selecting import prepared
from shardmix.cli.check_jobs import check_jobs
from shardmix.mixture.opening import load_settings
from shardmix.read import named_files
from shardmix.report.check import check_shard
from shardmix.storage.file_names import address_below
from tests.support.data import image_bytes, index, write_config, write_subset
from tests.support.media import sound_file, tone
from tests.support.pictures import npy
from tests.support.resume import plain
from tests.support.rows import rows_in, samples_of, write_file
from tests.support.server import Server, self_signed

QUICK = {"network": {"backoff": 0.001}}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return str(folder)


def content(number, size=0):
    return f"file {number}".encode().ljust(size, b".")


def numbered(tmp_path, count, kind="jsonl", size=lambda number: 0, name=lambda number: f"{number % 3}/{number}.bin"):
    """Rows whose column `image` names a file with the row's number `n` in it."""
    folder = put(tmp_path / "images", {name(n): content(n, size(n)) for n in range(count)})
    return write_file(tmp_path / f"rows.{kind}", [{"n": n, "image": name(n)} for n in range(count)]), folder


def pictures(tmp_path, sizes, column="image"):
    folder = put(tmp_path / "images", {f"{n}.jpg": image_bytes(*size, "JPEG") for n, size in enumerate(sizes)})
    return write_file(tmp_path / "rows.jsonl", [{"n": n, column: f"{n}.jpg"} for n in range(len(sizes))]), folder


def numbers_in(batches):
    """Also checks that each row has its own file."""
    found = []
    for batch in batches:
        assert [data.rstrip(b".") for data in batch["image"]] == [content(n) for n in batch["n"].tolist()]
        found += batch["n"].tolist()
    return found


def file_requests(server):
    return [request.path for request in server.requests if request.path.startswith("/images")]


def one_row(tmp_path, name, folder, **mix):
    rows = write_file(tmp_path / "one.jsonl", [{"image": name}])
    os.utime(rows, ns=(0, hash(repr(name)) % 10**18))  # another version, whatever the clock's step
    return rows_in(rows, mix, files={"image": folder})[0]["image"]


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_batches_and_states_do_not_depend_on_where_the_files_lie(tmp_path, server, kind):
    rows, folder = numbered(tmp_path, 60, kind)

    def loader_of(shards, files):
        return Loader(Mixer({"s": Subset(shards, files={"image": files})}, 4, stop="all_exhausted"))

    here, there = loader_of(rows, folder), loader_of(f"{server.url}/rows.{kind}", f"{server.url}/images/")
    run = [(plain(batch), here.state_dict()) for batch in here]
    assert [(plain(batch), there.state_dict()) for batch in there] == run
    assert sorted(n for batch, _ in run for n in batch["n"]) == list(range(60))
    assert len(file_requests(server)) == 60

    server.forget()
    resumed = loader_of(rows, f"{server.url}/images")
    resumed.load_state_dict(run[9][1])
    assert numbers_in(resumed) == [n for batch, _ in run[10:] for n in batch["n"]]
    assert len(file_requests(server)) == 20


def test_a_row_names_a_list_of_files_or_none_and_other_subsets_keep_their_text(tmp_path, server):
    folder = put(tmp_path / "images", {"a": b"A", "b": b"B", "empty": b""})
    names = ["a", ["b", "a", "b"], [], None, "", [["a"], [None]], "empty", {"bytes": None, "path": "b"}]
    rows = write_file(tmp_path / "rows.jsonl", [*({"image": name} for name in names), {"other": 1}])
    for files in (folder, f"{server.url}/images"):
        found = [row.get("image") for row in rows_in(rows, files={"image": files})]
        assert found == [b"A", [b"B", b"A", b"B"], [], None, None, [[b"A"], [None]], b"", b"B", None]

    only = write_file(tmp_path / "only.jsonl", [{"image": "a"}] * 8)
    [batch] = Mixer({"named": Subset(only, files={"image": folder}), "text": only}, 16, stop="once")
    assert set(zip(batch["__subset__"], batch["image"])) == {("named", b"A"), ("text", "a")}
    with pytest.raises(DataError, match=r"one.jsonl:0.*must hold a name or a list of names, and it holds 7"):
        one_row(tmp_path, 7, folder)


def test_only_the_files_of_planned_rows_and_picked_columns_are_fetched(tmp_path, server):
    rows, _ = numbered(tmp_path, 64, "parquet")
    files = {"image": f"{server.url}/images"}
    mix = Mixer(
        {"s": Subset(rows, files=files, where={"n": {"max": 31}}, key="image")},
        4,
        stop="all_exhausted",
        rank=1,
        world_size=2,
    )
    batches = list(mix)
    keys = [key for batch in batches for key in batch["__key__"]]
    assert keys == [f"{n % 3}/{n}.bin" for n in numbers_in(batches)]
    assert sorted(file_requests(server)) == sorted(f"/images/{key}" for key in keys)
    assert len(keys) == 16

    server.forget()
    assert mix.get("s", "1/40.bin")["image"] == content(40)
    assert len(rows_in(rows, files=files, fields=["n"], where={"image": ["0/3.bin", "1/4.bin"]})) == 2
    assert file_requests(server) == ["/images/1/40.bin"]


def test_many_requests_are_in_flight_ahead_of_their_batches(tmp_path, server):
    rows, _ = numbered(tmp_path, 26, name=str)
    together = threading.Barrier(24)

    def wait_for_the_others(request):
        if request.path not in ("/images/0", "/images/1"):
            together.wait(30)

    server.refuses = wait_for_the_others
    mix = Mixer({"s": Subset(rows, files={"image": f"{server.url}/images"})}, 2, shuffle=False, stop="all_exhausted")
    assert numbers_in(mix) == list(range(26))
    assert len(file_requests(server)) == 26


@pytest.mark.parametrize("is_remote", [True, False])
def test_files_that_turn_out_large_stay_within_the_buffer(tmp_path, server, monkeypatch, is_remote):
    rows, folder = numbered(tmp_path, 60, size=lambda number: 2**18 * (number >= 10))
    monkeypatch.setattr(named_files, "_TOLERATED_WAIT_SECONDS", -1)  # as on a slow disk
    held = []
    make_room = named_files.FileFetcher._make_room

    def watched(self, fetch, size):
        make_room(self, fetch, size)
        held.append(self._held_bytes)

    monkeypatch.setattr(named_files.FileFetcher, "_make_room", watched)
    subset = Subset(rows, files={"image": f"{server.url}/images" if is_remote else folder})
    assert numbers_in(Mixer({"s": subset}, 2, shuffle=False, stop="all_exhausted", buffer_bytes=2**22)) == list(
        range(60)
    )
    assert 2**19 <= max(held) <= 2**21


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_of_weights_keeps_the_batches_and_what_was_fetched_ahead(tmp_path, server, workers):
    rows, folder = numbered(tmp_path, 48, "parquet")

    def run(files):
        halves = {"low": {"max": 23}, "high": {"min": 24}}
        subsets = {name: Subset(rows, files={"image": files}, where={"n": n}) for name, n in halves.items()}
        loader = Loader(Mixer(subsets, 4, stop="all_exhausted"), num_workers=workers)
        found = []
        for step, batch in enumerate(loader):
            found += numbers_in([batch])
            if step in (2, 3, 9):
                loader.reweight({"low": step, "high": step + 1})
        return found

    delivered = run(f"{server.url}/images")
    assert delivered == run(folder)
    assert workers or len(file_requests(server)) < len(delivered) + 24


def test_a_change_does_not_read_again_the_rows_that_waited_for_their_files(tmp_path, server):
    put(tmp_path / "images", {"a": b"A"})
    padding = np.random.default_rng(0).bytes(3000).hex()
    write_file(tmp_path / "rows.jsonl.gz", [{"image": "a", "padding": padding}] * 1500)
    files = {"image": f"{server.url}/images"}
    subsets = {"s": Subset(f"{server.url}/rows.jsonl.gz", files=files), "t": write_subset(tmp_path, "t", [4])}
    loader = Loader(Mixer(subsets, 50, stop={"steps": 24}, network={"concurrency": 64}))
    for step, _ in zip(range(12), loader):
        if step == 8:
            server.forget()
            loader.reweight({"s": 1, "t": 2})
    assert not [request for request in server.requests if request.path.endswith(".gz")]


def test_https_with_faults_a_signature_and_the_cache(tmp_path, monkeypatch):
    rows, _ = numbered(tmp_path, 12, size=lambda number: 5000)
    certificate = self_signed(tmp_path / "server.pem")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with Server(tmp_path, certificate).running() as server:
        server.query, server.fault_rate, server.stall = "sig=secret", 0.3, 0
        subsets = {"s": Subset(rows, files={"image": f"{server.url}/images?sig=secret"})}
        assert sorted(numbers_in(Mixer(subsets, 4, stop="all_exhausted", **QUICK))) == list(range(12))
        assert server.injected

        server.fault_rate = 0
        cached = Mixer(subsets, 4, stop="all_exhausted", cache={"max_bytes": "1MB", "dir": tmp_path / "cache"})
        numbers_in(cached)
        server.forget()
        assert sorted(numbers_in(cached)) == list(range(12))
        assert server.bytes_sent() == 12  # one of each file, for its version

        put(tmp_path / "images", {"0/0.bin": b"new"})
        assert cached.get("s", "rows.jsonl:0")["image"] == b"new"
        (tmp_path / "images/0/0.bin").unlink()
        with pytest.raises(DataError, match=r"subset 's'.*rows.jsonl:0.*the file '0/0.bin' in https://") as raised:
            list(cached)
        assert "secret" not in str(raised.value)


def test_a_bucket_gets_the_options_of_local_rows_and_takes_odd_names_plainly(tmp_path, bucket):
    names = ["a b+c.bin", "%2e%2e/x", "x#1", "*.bin", "{1,2}", "pipe:ls", "é\\x"]
    put(tmp_path / "images", {name: name.encode() for name in names})
    bucket.publish()
    rows = write_file(tmp_path / "rows.jsonl", [{"image": name} for name in [*names, f"{bucket.url}/images/x#1"]])
    found = rows_in(rows, files={"image": f"{bucket.url}/images"}, storage_options=bucket.options)
    assert [row["image"].decode() for row in found] == [*names, "x#1"]


@pytest.mark.filterwarnings("ignore:.*Reading on, because of on_error")
def test_missing_and_corrupt_files_are_substituted_alike_everywhere(tmp_path, server):
    rows, folder = pictures(tmp_path, [(8, 8)] * 12, column="file")
    (tmp_path / "images/0.jpg").unlink()
    put(tmp_path / "images", {"5.jpg": b"<html>Not found</html>", "7.jpg": b""})

    def batch_from(files):
        subset = Subset(rows, files={"file": files}, resize=4)
        [batch] = Mixer({"s": subset}, 12, stop="all_exhausted", on_error="substitute")
        return plain(batch)

    batch = batch_from(folder)
    assert batch == batch_from(f"{server.url}/images")
    assert sum(batch["__substituted__"]) == 3
    assert not {0, 5, 7} & set(batch["n"])
    assert np.shape(batch["file"]) == (12, 3, 4, 4)


def test_a_name_never_leaves_its_folder(tmp_path, server):
    folder = put(tmp_path / "images", {"a/b": b"inside"})
    put(tmp_path, {"secret": b"secret", "images2/secret": b"secret"})
    leaving = ["../secret", "a/../../secret", "..\\secret", "../images/a/b", f"{tmp_path}/secret", "/secret"]
    leaving += [
        f"{folder}2/secret",
        f"{folder}/../secret",
        f"file://{tmp_path}/secret",
        "/" + server.url[6:] + "/secret",
    ]
    leaving += [
        f"{server.url}/{path}" for path in ("secret", "images2/secret", "images/%2e%2e/secret", "images//secret")
    ]
    for name in leaving:
        for files in (folder, f"{server.url}/images", "s3://bucket/images"):
            with pytest.raises(DataError, match="outside"):
                address_below(files, name)
    for files in (folder, f"{server.url}/images"):
        with pytest.raises(DataError, match=r"the file '\.\./secret' in .*: it lies outside"):
            one_row(tmp_path, "../secret", files)
    assert not server.requests

    for name in ["a?versionId=1", "a::b", "a\r\nb", "a\0", "\ud800", ".", "zip://a::s3://bucket/images/b"]:
        with pytest.raises(DataError):
            address_below("s3://bucket/images", name)
    for files, name in [("gs://bucket", "a#1"), ("ftp://host/images", "%2e%2e/a")]:
        with pytest.raises(DataError, match="has a meaning"):
            address_below(files, name)


def test_what_an_address_gives_a_meaning_is_a_plain_name(tmp_path, server):
    names = ["a?b=c", "a#b", "%2e%2e/secret", "a%20b", "a::b", "a\\b", "*", "[ab]", "{a,b}", "pipe:ls", "~", "é ;"]
    folder = put(tmp_path / "images", {name: name.encode() for name in [*names, "a", "a b"]})
    rows = write_file(tmp_path / "rows.jsonl", [{"image": name} for name in [*names, "./x/../a"]])
    for files in (folder, f"{server.url}/images"):
        assert [row["image"].decode() for row in rows_in(rows, files={"image": files})] == [*names, "a"]
    assert one_row(tmp_path, f"{server.url}/images/a%20b", f"{server.url}/images") == b"a b"


def test_links_and_absolute_paths_work_only_inside_the_folder(tmp_path):
    folder = put(tmp_path / "images", {"a/b": b"inside"})
    put(tmp_path, {"out/secret": b"secret"})
    links = {"alias": "images", "images/file": "a/b", "images/dir": "a", "images/loop": "loop"}
    links |= {
        "images/bad": "../out/secret",
        "images/baddir": "../out",
        "images/chain": "bad",
        "images/null": os.devnull,
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    inside = ["file", "dir/b", f"{folder}/a/b", f"{tmp_path}/alias/a/b", f"file://{folder}/a/b"]
    for files in (folder, str(tmp_path / "alias")):
        assert one_row(tmp_path, inside, files) == [b"inside"] * 5
    for name in ("bad", "baddir/secret", "chain", "null", f"{folder}/bad"):
        with pytest.raises(DataError, match="a link leads outside"):
            one_row(tmp_path, name, folder)

    os.mkfifo(tmp_path / "images/fifo")
    for name in ("fifo", "loop", "a", "x" * 300):
        with pytest.raises(DataError, match=r"not a regular file|no such file"):
            one_row(tmp_path, name, folder)


def test_a_file_is_no_larger_than_the_limit(tmp_path, server):
    folder = put(tmp_path / "images", {"a": bytes(2000)})
    for files in (folder, f"{server.url}/images"):
        with pytest.raises(DataError, match=r"larger than 1000 bytes \(limits.member_bytes\)"):
            one_row(tmp_path, "a", files, limits={"member_bytes": 1000})


def test_keys_go_only_to_the_server_that_they_are_for(tmp_path, server):
    rows, _ = numbered(tmp_path, 2)
    options = {"headers": {"Authorization": "Bearer dummy"}}
    with Server(tmp_path).running() as other:
        files = {"image": f"{other.url}/images"}
        put(tmp_path, {"list.txt": f"{server.url}/rows.jsonl\n".encode()})
        for shards in (f"{server.url}/rows.jsonl", str(tmp_path / "list.txt")):
            assert len(rows_in(shards, files=files, storage_options=options)) == 2
        assert not any("authorization" in request.headers for request in other.requests)
        assert all("authorization" in request.headers for request in server.requests)

        other.forget()
        rows_in(rows, files=files, storage_options=options)
        assert [request.headers["authorization"] for request in other.requests] == ["Bearer dummy"] * 2
        with pytest.raises(ConfigError, match="several servers"):
            Subset(rows, files=files | {"mask": server.url}, storage_options=options)


def test_settings_that_cannot_work_are_refused(tmp_path):
    rows, folder = numbered(tmp_path, 2)
    for address in ("pipe:cat a", "zip://a::s3://bucket/a.zip", "s3://", "s3://bucket/a?versionId=1"):
        with pytest.raises(ConfigError, match=r"files\.image"):
            Subset(rows, files={"image": address})
    with pytest.raises(ConfigError, match=r"join\.more\.files\.image"):
        Subset(rows, files={"more.image": folder}, join={"more": rows})
    refusals = {
        "there is no folder": Subset(rows, files={"image": tmp_path / "imgs"}),
        "files names the column 'imgae', but the rows have image, n": Subset(rows, files={"imgae": folder}),
        "files is for rows": Subset(write_subset(tmp_path, "t", [2]), files={"txt": folder}),
    }
    for message, subset in refusals.items():
        with pytest.raises(ConfigError, match=message):
            Mixer({"s": subset}, 1)


def test_files_decode_as_the_fields_of_a_tar_do(tmp_path):
    depth, ppm = io.BytesIO(), image_bytes(6, 8, "PPM")
    Image.fromarray(np.full((6, 8), 40000, np.uint16)).save(depth, "PNG")
    files = {"a.ppm": ppm, "bare": image_bytes(6, 8, "JPEG"), "d.png": depth.getvalue(), "a.txt": b"cat"}
    files |= {"a.npy": npy(np.arange(3)), "a.pkl": b"I7\n.", "a.wav": sound_file(tone(0.5, 8000), 8000)}
    folder = put(tmp_path / "files", files)
    row = {"views": ["a.ppm", "a.ppm"], "file": "bare", "z": "d.png", "text": "a.txt", "ids": "a.npy", "p": "a.pkl"}
    rows = write_file(tmp_path / "rows.jsonl", [row | {"sound": "a.wav"}])
    columns = dict.fromkeys([*row, "sound"], folder)
    decode = {**dict.fromkeys(row, "auto"), "sound": "audio"}
    [sample] = samples_of(rows, files=columns, decode=decode, resize=4)
    assert [view[:, 0, 0].tolist() for view in sample["views"]] == [[200, 30, 90]] * 2
    assert sample["file"].shape == (3, 4, 4)
    assert sample["z"].unique().tolist() == [40000]
    assert (sample["text"], sample["ids"].tolist(), sample["p"]) == ("cat", [0, 1, 2], b"I7\n.")
    assert sample["sound"].shape[-1] == 4000
    with pytest.raises(DataError, match="cannot decode 'p'"):  # the data cannot choose a pickle
        samples_of(rows, files=columns, decode={"p": "array"})


def is_wide(sample):
    return sample["image"].shape[2] > sample["image"].shape[1]


def is_even(sample):
    return sample["n"] % 2 == 0


def test_values_look_into_the_files_and_fetch_each_once(tmp_path, server, monkeypatch):
    monkeypatch.setenv("SHARDMIX_CACHE", str(tmp_path))  # rows in there are no listing of a folder
    rows, folder = pictures(tmp_path, [(32, 64), (64, 32), (16, 64)] * 4)
    remote = {"image": f"{server.url}/images"}

    def selected(**subset):
        server.forget()
        mix = Mixer({"s": Subset(rows, **subset)}, 1, stop="once", shuffle=False)
        fetched = len(file_requests(server))
        return [sample["n"] for sample in mix.samples()], fetched

    where = {"image.height": {"min": 32}, "image.width": {"min": 64}}
    assert selected(files=remote, where=where) == ([0, 3, 6, 9], 12)
    assert selected(files=remote, where=where) == ([0, 3, 6, 9], 0)
    assert selected(files=remote, values={"even": is_even}, where={"even": True}) == ([0, 2, 4, 6, 8, 10], 0)
    found, _ = selected(files=remote, decode=True, values={"wide": is_wide}, where={"wide": False}, key="image")
    assert found == [1, 4, 7, 10]

    other = put(tmp_path / "other", {f"{n}.jpg": image_bytes(64 * (n == 5) + 1, 64, "JPEG") for n in range(12)})
    assert selected(files={"image": other}, where=where)[0] == [5]
    os.unlink(f"{other}/3.jpg")
    with pytest.raises(DataError, match=r"rows.jsonl:3.*the file '3.jpg'.*no such file"):
        selected(files={"image": other}, where={"image.height": {"min": 1}, "image.seconds": {"min": 1}})

    buckets = Subset(
        rows, files={"image": folder}, split_by="aspect", aspect={"ratios": ["1:2", "2:1"], "multiple": 2}, resize=8
    )
    for batch in Mixer({"s": buckets}, 4, batching="per_subset", stop="once"):
        assert {n % 3 == 1 for n in batch["n"].tolist()} == {batch["image"].shape[2] > batch["image"].shape[3]}


@pytest.mark.parametrize("kept_in", ["cache", "prepared", "index", "remote"])
@pytest.mark.parametrize("by_function", [False, True])
def test_values_notice_a_file_that_was_missing_and_files_that_are_replaced(
    tmp_path, server, monkeypatch, kept_in, by_function
):
    if kept_in == "prepared":
        monkeypatch.setattr(prepared, "LARGE", 1)
    rows, folder = pictures(tmp_path, [(32, 64), (64, 32)] * 2)
    subset = {"shards": rows, "files": {"image": f"{server.url}/images" if kept_in == "remote" else folder}}
    if by_function:
        subset |= {"decode": True, "values": {"wide": f"{__name__}:is_wide"}, "where": {"wide": True}}
    else:
        subset |= {"where": {"image.width": {"min": 64}}}
    config = write_config(
        tmp_path / "mix.json", subsets={"s": subset}, stop="once", shuffle=False, on_error="substitute"
    )

    def selected():
        return [sample["n"] for sample in Mixer.from_config(config).samples()]

    lacks_a_file = by_function or kept_in != "index"  # which indexing tolerates only in a function
    if lacks_a_file:
        os.unlink(f"{folder}/2.jpg")
    if kept_in == "index":
        index(config)
    if lacks_a_file:
        assert selected() == [0]
        server.forget()
        assert selected() == [0]
        assert "/images/1.jpg" not in file_requests(server)
    put(tmp_path / "images", {"2.jpg": image_bytes(32, 64, "JPEG")})
    assert selected() == [0, 2]
    if kept_in != "remote":
        put(tmp_path / "images", {"1.jpg": image_bytes(100, 300, "JPEG")})
        assert selected() == [0, 1, 2]


def test_a_speech_manifest_with_lengths_and_an_index_that_moves(tmp_path, server):
    home = tmp_path / "first"
    seconds = [0.1, 0.1, 0.4, 0.4] * 2
    put(home / "images", {f"{n}.wav": sound_file(tone(length, 8000), 8000) for n, length in enumerate(seconds)})
    write_file(home / "rows.jsonl", [{"n": n, "audio": f"{n}.wav"} for n in range(8)])
    subset = {
        "shards": "rows.jsonl",
        "files": {"audio": "images/"},
        "length": "audio",
        "decode": {"audio": {"audio": {"rate": 8000}}},
    }
    settings = {"batching": "by_length", "batch_budget": 0.85, "buckets": [0.2], "pad": True, "stop": "once"}
    config = write_config(
        home / "mix.json", subsets={"s": subset | {"where": {"audio.seconds": {"min": 0.05}}}}, **settings
    )
    index(config)
    here = [plain(batch) for batch in Mixer.from_config(config)]
    assert sorted(n for batch in here for n in batch["n"]) == list(range(8))
    assert all(len({seconds[n] for n in batch["n"]}) == 1 for batch in here)

    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    subset |= {"shards": f"{server.url}/rows.jsonl", "files": {"audio": f"{server.url}/images"}}
    moved = Mixer({"s": subset | {"where": {"audio.seconds": {"min": 0.05}}}}, **settings)
    assert not file_requests(server)
    assert [plain(batch) for batch in moved] == here


def test_the_entries_of_a_row_share_one_request(tmp_path, server):
    put(tmp_path / "images", {str(n): content(n) for n in range(10)})
    rows = write_file(tmp_path / "rows.jsonl", [{"n": n, "image": str(n), "parts": 4} for n in range(10)])
    mix = Mixer(
        {"s": Subset(rows, files={"image": f"{server.url}/images"}, expand="parts")},
        2,
        stop="all_exhausted",
        network={"concurrency": 1},
    )
    assert sorted(numbers_in(mix)) == sorted([*range(10)] * 4)
    assert len(file_requests(server)) == 10
    assert any("up to 4.0 times in a pass. Set cache" in warning for warning in mix.plan()["warnings"])


def test_segments_of_named_recordings_are_batched_by_length(tmp_path, server):
    put(tmp_path / "images", {"a.wav": sound_file(np.arange(8000, dtype=np.float32) / 2**15, 8000)})
    segments = [{"start": 0.25, "end": 0.5}, {"start": 0.5, "end": 1}]
    rows = write_file(tmp_path / "rows.jsonl", [{"audio": "a.wav", "segments": segments}])
    decode = {"audio": {"audio": {"start": "segments.start", "end": "segments.end"}}}
    subset = Subset(rows, files={"audio": f"{server.url}/images"}, expand="segments", decode=decode, length="audio")
    mix = Mixer({"s": subset}, batching="by_length", batch_budget=0.5, pad=True, stop="once")
    clips = [(batch["audio"].flatten() * 2**15).round().tolist() for batch in mix]
    assert sorted(clips) == [list(range(2000, 4000)), list(range(4000, 8000))]


def test_named_texts_are_packed(tmp_path):
    folder = put(tmp_path / "texts", {"a.txt": b"aaa", "b.txt": b"bbbbb"})
    rows = write_file(tmp_path / "rows.jsonl", [{"text": "a.txt"}, {"text": "b.txt"}])
    pack = {"length": 8, "field": "text", "tokenizer": lambda text: list(text.encode())}
    [batch] = Mixer({"s": Subset(rows, files={"text": folder})}, 1, pack=pack, stop="once")
    assert bytes(batch["input_ids"][0].tolist()) in (b"aaabbbbb", b"bbbbbaaa")


def test_a_join_names_files_too(tmp_path):
    rows, folder = numbered(tmp_path, 4)
    labels = write_file(tmp_path / "labels.jsonl", [{"n": n} for n in (3, 1)])
    join = {"more": {"shards": rows, "key": "n", "files": {"image": folder}}}
    assert [row["more.image"] for row in rows_in(labels, key="n", join=join)] == [content(3), content(1)]


@pytest.mark.parametrize("decode", [False, True])
def test_check_reads_the_files(tmp_path, decode):
    rows, _ = pictures(tmp_path, [(8, 8)] * 6, column="file")
    (tmp_path / "images/2.jpg").unlink()
    put(tmp_path / "images", {"4.jpg": b"<html>"})
    config = write_config(
        tmp_path / "mix.json", subsets={"s": {"shards": rows, "files": {"file": "images"}}}, batch_size=1
    )
    [job], problems = check_jobs(load_settings(config), decode)
    problems += check_shard(job).problems
    assert len(problems) == 1 + decode
    assert "'rows.jsonl:2': the file '2.jpg'" in problems[0]
    assert not decode or "'rows.jsonl:4': cannot decode 'file'" in problems[1]


def test_plan_says_what_small_reads_cost(tmp_path, server):
    folder = put(tmp_path / "images", {"a": bytes(2048)})
    rows = write_file(tmp_path / "rows.jsonl", [{"image": ["a"] * 3}, {"image": None}] * 4000)

    def plan_of(files):
        return Mixer({"s": Subset(rows, files={"image": files})}, 8, stop="all_exhausted").plan(world_size=2)

    plan = plan_of(f"{server.url}/images")
    assert (plan["files_read"], plan["requests"], plan["bytes_fetched"]) == (6000, 6000, 6000 * 2048)
    assert "Each rank reads about 6,000 loose files of 2 KiB each" in repr(plan)
    assert any("12,000 requests" in warning and "pack them into tar" in warning for warning in plan["warnings"])
    local = plan_of(folder)
    assert (local["file_bytes"], local["requests"], local["warnings"]) == (6000 * 2048, 0, [])
