import gzip

import numpy as np
import pytest

import shardmix
from shardmix.catalog.selecting.keys import KeyTable
from tests.support.data import everything, flat, write_config
from tests.support.rows import write_file
from tests.support.server import Server

UIDS = [f"{number * 0x0123456789ABCDEF0123456789ABCDEF:032x}" for number in range(20)]
WANTED = UIDS[3::4]
WRITERS = {
    "texts.npy": lambda path: np.save(path, np.array(WANTED)),
    "bytes.npy": lambda path: np.save(path, np.array(WANTED, "S")[:, None]),
    "datacomp.npy": lambda path: np.save(path, np.array([(int(u[:16], 16), int(u[16:], 16)) for u in WANTED], "u8,u8")),
    "one.parquet": lambda path: write_file(path, [{"any": uid} for uid in [*WANTED, None]]),
    "several.parquet": lambda path: write_file(path, [{"n": 1, "uid": uid} for uid in WANTED]),
    "notepad.txt": lambda path: path.write_text("\r\n\r\n".join(WANTED * 2), "utf-8-sig"),
    "powershell.txt": lambda path: path.write_text(" \n".join(WANTED), "utf-16"),
    "list.txt.gz": lambda path: path.write_bytes(gzip.compress("\n".join([*WANTED, "other"]).encode())),
}

pytestmark = pytest.mark.quick


@pytest.fixture
def shards(tmp_path):
    return write_file(tmp_path / "a.jsonl", [{"n": n, "json": {"uid": uid}, "uid": uid} for n, uid in enumerate(UIDS)])


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_list(name, shards, server, tmp_path):
    WRITERS[name](tmp_path / name)
    assert everything(shards, key="uid", where={"__key__": {"in_file": f"{server.url}/{name}"}}) == WANTED
    own = {"shards": "a.jsonl", "key": "uid", "where": {"json.uid": {"in_file": name, "not_in": WANTED[0]}}}
    config = write_config(tmp_path / "mix.json", subsets={"a": own}, batch_size=9, stop="once", shuffle=False)
    assert flat(shardmix.Mixer.from_config(config)) == WANTED[1:]


def test_numbers_are_compared_as_numbers(shards, tmp_path):
    np.save(tmp_path / "n.npy", np.array([3.0, 7.0]))
    assert everything(shards, key="n", where={"n": {"in_file": tmp_path / "n.npy"}}) == ["3", "7"]


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.array(WANTED, object)), "only pickle can load"),
        ("a.npy", lambda path: np.save(path, np.zeros((2, 2))), "must be a list"),
        ("a.txt", lambda path: path.write_text("\n"), "lists nothing"),
        ("a.json", lambda path: path.write_text('["a"]'), "not a list that in_file reads"),
        ("a.parquet", lambda path: write_file(path, [{"a": 1, "b": 2}]), "one named 'uid'. It has a, b"),
        ("absent.txt", lambda path: None, "no such file"),
    ],
)
def test_a_bad_list_is_named(name, write, message, shards, tmp_path):
    write(tmp_path / name)
    with pytest.raises(shardmix.ShardmixError, match=f"subset 's': where.uid.in_file: .*{name}: .*{message}"):
        everything(shards, where={"uid": {"in_file": tmp_path / name}})


def test_hashes_that_agree_in_their_first_half_are_told_apart():
    table = KeyTable([np.array([[5, 1], [9, 9], [5, 2]], np.uint64)], numbered=True)
    places = table.find(np.array([[5, 2], [5, 3], [5, 1], [10, 0]], np.uint64))
    assert [table.numbers[place] if place >= 0 else None for place in places] == [2, None, 0, None]


def test_a_list_on_another_server_gets_no_credentials(shards, server, tmp_path):
    WRITERS["texts.npy"](tmp_path / "texts.npy")
    with Server(tmp_path).running() as other:
        where, options = {"uid": {"in_file": f"{other.url}/texts.npy"}}, {"headers": {"Authorization": "secret"}}
        assert everything(f"{server.url}/a.jsonl", key="uid", where=where, storage_options=options) == WANTED
    assert {request.headers.get("authorization") for request in other.requests} == {None}
