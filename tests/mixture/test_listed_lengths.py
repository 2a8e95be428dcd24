"""Rows and buckets from the lengths that a token file's index lists, which are never held whole."""

import itertools
import tracemalloc

import numpy as np
import pytest

import shardmix
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.lengths import loading
from shardmix.formats.tokens.file import TokenFile
from shardmix.formats.tokens.shard import TokenShard
from shardmix.mixture.items import lengths as scanning
from shardmix.plan import packing
from tests.support.data import shardmix_cli, write_config
from tests.support.resume import global_epoch, loaders, plain
from tests.support.rows import write_file
from tests.support.token_files import megatron_index, write_megatron
from tests.support.tokens import pieces_in

COUNT, PART = 3000, 700
ROWS = {"pack": 32, "batch_size": 16}
BUCKETS = {"batching": "by_length", "length": "input_ids", "batch_budget": 300, "buckets": 4, "pad": True}
# Each token says which document it is from, and where it stands there.
DOCUMENTS = [list(range(100 * number, 100 * number + 1 + number**2 % 37)) for number in range(COUNT)]

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


@pytest.fixture
def listed(monkeypatch):
    """The size of each range of lengths that is read, once a few hundred documents make a part."""
    sizes, lengths = [], TokenShard.lengths
    monkeypatch.setattr(scanning, "_PART_SAMPLES", PART)
    monkeypatch.setattr(loading, "_LISTED_AT_ONCE", PART)
    monkeypatch.setattr(TokenShard, "lengths", lambda shard, *span: sizes.append(np.ptp(span)) or lengths(shard, *span))
    return sizes


@pytest.fixture
def subsets(tmp_path):
    return {"a": str(write_megatron(tmp_path / "a", DOCUMENTS, "int32"))}


def tokens_in(batches):
    return sorted(token for batch in batches for _, ids in pieces_in(batch) for token in ids)


def test_a_pass_over_a_file_of_many_parts_has_each_token_once(subsets, listed):
    batches = global_epoch(loaders(subsets, 3, stop="once", **ROWS))
    assert tokens_in(batches) == list(itertools.chain(*DOCUMENTS))
    assert max(listed) <= PART


def test_a_hold_out_after_and_a_history_go_by_the_same_parts(subsets, listed, tmp_path):
    settings = {"holdout": "10%", **ROWS}
    loader = shardmix.Loader(shardmix.Mixer(subsets, **settings | {"too_long": "drop"}), history=tmp_path / "history")
    first = [plain(batch) for batch in itertools.islice(loader, 20)]
    loader.save_used(tmp_path / "used")
    assert loader.steps_of("a", first[7]["__key__"][3][0]) == [7]
    rest = list(shardmix.Mixer(subsets, after=tmp_path / "used", stop="once", too_long="drop", **settings))
    held_out = list(shardmix.Mixer(subsets, too_long="drop", **settings).holdout())
    assert 200 < sum(map(len, itertools.chain(*(batch["__key__"] for batch in held_out)))) < 400
    assert tokens_in(first + rest + held_out) == [token for ids in DOCUMENTS if len(ids) <= 32 for token in ids]
    assert max(listed) <= PART


@pytest.mark.parametrize("drop_last", [False, True])
def test_buckets_are_those_of_a_table_of_the_same_documents(subsets, listed, tmp_path, monkeypatch, drop_last):
    table = {"a": str(write_file(tmp_path / "table.parquet", [{"input_ids": ids} for ids in DOCUMENTS]))}
    settings = BUCKETS | {"shuffle": False, "drop_last": drop_last}
    expected = shardmix.Mixer(table, **settings)
    monkeypatch.setattr(prepared, "LARGE", 1)
    monkeypatch.setattr(prepared, "_HELD_BYTES", 1000)
    found = shardmix.Mixer(subsets, **settings)
    for key in ("buckets", "padding", "fill", "dropped"):
        assert found.plan()["subsets"][0][key] == expected.plan()["subsets"][0][key]
    assert [batch["input_ids"].tolist() for batch in found] == [batch["input_ids"].tolist() for batch in expected]
    assert max(listed) <= PART


@pytest.mark.parametrize("settings", [ROWS, BUCKETS])
def test_no_token_is_read_for_its_length(subsets, tmp_path, monkeypatch, settings):
    read, ids = [], TokenFile.ids
    monkeypatch.setattr(TokenFile, "ids", lambda file, *span: read.append(np.ptp(span)) or ids(file, *span))
    assert len(shardmix.Mixer(subsets, **settings))
    assert sum(read) < sum(map(len, DOCUMENTS)) / 4  # the first samples are looked at
    shardmix_cli("index", write_config(tmp_path / "mix.json", subsets=subsets, **settings))
    assert not list(tmp_path.rglob("*.values"))


def test_a_document_that_is_too_long_is_named(subsets):
    with pytest.raises(shardmix.DataError, match=r"a\.bin, sample 'a\.bin:6': its length is 37"):
        shardmix.Mixer(subsets, too_long="error", **ROWS)


@pytest.mark.parametrize("settings", [{"pack": 2**16}, BUCKETS | {"batch_budget": 2**20}])
def test_building_takes_no_memory_for_each_document(tmp_path, monkeypatch, settings):
    count = 2**20
    (tmp_path / "a.idx").write_bytes(megatron_index(np.resize([500, 1000], count)))
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(count * 750 * 2)
    monkeypatch.setattr(scanning, "_PART_SAMPLES", 2**12)
    monkeypatch.setattr(scanning, "cores", lambda: 1)
    monkeypatch.setattr(packing, "_PIECES_AT_ONCE", 2**12)
    monkeypatch.setattr(prepared, "_HELD_BYTES", 2**16)
    shardmix.Mixer({"a": str(write_megatron(tmp_path / "small", DOCUMENTS, "int32"))}, **settings)  # for the imports
    tracemalloc.start()
    try:
        shardmix.Mixer({"a": str(tmp_path / "a.idx")}, **settings)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * count
