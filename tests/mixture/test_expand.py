"""`expand`: a sample stands once for each of its entries, and is read once for all of them."""

import io
import itertools
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.catalog.selecting import entries, prepared
from shardmix.mixture import sizing
from shardmix.read import budget
from shardmix.read.buffer import ReadBuffer
from tests.support.data import image_bytes, index, write_subset
from tests.support.resume import check_resume
from tests.support.rows import write_file, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def count_of(number):
    return number * 7 % 5


def talk_row(key, number):
    segments = [{"text": f"{key} {entry}"} for entry in range(count_of(number))]
    return {"id": key, "n": count_of(number), "segments": segments, "lang": number % 3, "length": 1 + number % 6}


def talk_files(key, number):
    array = io.BytesIO()
    np.save(array, np.zeros((count_of(number), 2)))
    return {
        "json": json.dumps(talk_row(key, number)).encode(),
        "cls": b"%d" % count_of(number),
        "npy": array.getvalue(),
    }


def entries_of(name, numbers):
    return [(f"{name}_{number:05}", entry) for number in numbers for entry in range(count_of(number))]


def delivered(batches):
    """The key and the entry of each sample that is not padding. The batches are lists of samples or of rows."""
    rows = (row if isinstance(row, list) else [row] for batch in batches for row in batch)
    return [(sample["__key__"], sample["__entry__"]) for row in rows for sample in row if not sample.get("__pad__")]


def mix_of(subset, batch_size=8, **settings):
    return shardmix.Mixer({"a": subset}, batch_size, **{"stop": "once", "collate": list} | settings)


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    return {
        "shards": write_rows(tmp_path_factory.mktemp("talks"), "a", [90, 1, 0, 110], "parquet", talk_row),
        "key": "id",
    }


@pytest.mark.parametrize("path", ["json.segments", "json.n", "cls", "npy"])
def test_a_tars_count_list_or_array_gives_the_entries(tmp_path, path):
    subset = {"shards": write_subset(tmp_path, "a", [1, 12, 0, 8], talk_files), "expand": path, "fields": ["cls"]}
    assert delivered(mix_of(subset, shuffle=False)) == entries_of("a", range(21))


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("path", ["segments", "n", "more.segments"])
def test_a_rows_count_or_list_gives_the_entries(tmp_path, kind, path):
    shards = write_rows(tmp_path, "a", [12, 8], kind, talk_row)
    more = write_file(tmp_path / f"more.{kind}", [talk_row(f"a_{n:05}", n) for n in reversed(range(20))])
    subset = {"shards": shards, "key": "id", "expand": path, "join": {"more": {"shards": more, "key": "id"}}}
    batches = list(mix_of(subset, shuffle=False))
    assert delivered(batches) == entries_of("a", range(20))
    for sample in itertools.chain(*batches):
        assert sample["more.segments"][sample["__entry__"]]["text"] == f"{sample['__key__']} {sample['__entry__']}"


@pytest.mark.parametrize(
    ("count", "problem"),
    [(-1, "negative"), (2.5, "not a whole"), (10**12, "above 1,000,000"), (None, "missing"), ({}, "missing")]
    + [(value, "is neither") for value in ("many", True)],
)
def test_an_unusable_count_names_its_sample_unless_that_is_left_out(tmp_path, count, problem):
    rows = [{"id": "good", "n": 2.0}, {"id": "odd", "n": count}]
    subset = {"shards": write_file(tmp_path / "a.jsonl", rows), "key": "id", "expand": "n"}
    with pytest.raises(shardmix.DataError, match=rf"subset 'a', shard .*a.jsonl, sample 'odd'.* its n .*{problem}"):
        mix_of(subset)
    assert sorted(delivered(mix_of(subset | {"where": {"id": "good"}}))) == [("good", 0), ("good", 1)]


def twice_the_count(sample):
    return 2 * sample["n"]


def test_a_function_gives_the_count_and_held_out_samples_keep_all_their_entries(talks):
    mix = mix_of(talks | {"values": {"twice": twice_the_count}, "expand": "twice", "holdout": 0.3})
    training, held_out = delivered(mix), delivered(mix.holdout())
    assert held_out and not dict(training).keys() & dict(held_out).keys()
    assert sorted(training + held_out) == [(f"a_{n:05}", entry) for n in range(201) for entry in range(2 * count_of(n))]
    key, _ = held_out[0]
    assert mix.get("a", key)["id"] == key and "__entry__" not in mix.get("a", key)


def test_the_index_has_the_counts(tmp_path, server):
    subset = {"shards": write_subset(tmp_path, "a", [200] * 3, talk_files), "expand": "json.segments"}
    (tmp_path / "mix.json").write_text(json.dumps({"subsets": {"a": subset}}))
    index(tmp_path / "mix.json")
    mix = mix_of(subset | {"shards": f"{server.url}/a-{{000..002}}.tar"}, 1)
    assert len(mix) == 1200 and not server.shard_log()


def test_a_lacking_count_may_be_corruption_that_is_tolerated(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 2}\n{"n": \n{}\n')
    with pytest.warns(shardmix.ShardmixWarning, match="2 of 3 samples have no usable value for n"):
        mix = mix_of({"shards": tmp_path / "a.jsonl", "expand": "n"}, on_error="substitute")
    assert sorted(delivered(mix)) == [("a.jsonl:0", 0), ("a.jsonl:0", 1)]


def test_no_entries_and_too_many_are_refused(talks, monkeypatch):
    with pytest.raises(shardmix.ConfigError, match="expand leaves no samples"):
        mix_of(talks | {"expand": "n", "where": {"n": 0}})
    monkeypatch.setattr(entries, "MOST_ENTRIES_OF_A_SUBSET", 100)
    with pytest.raises(shardmix.ConfigError, match="expand gives it 400 entries"):
        mix_of(talks | {"expand": "n"})


@pytest.mark.parametrize(
    ("subset", "settings"),
    [
        ({}, {}),
        ({"split_by": "lang"}, {}),
        ({"split_by": "lang"}, {"batching": "per_subset"}),
        ({}, {"batching": "by_length", "length": "length", "batch_budget": 20, "buckets": 3}),
        ({}, {"pack": {"length": 16, "by": "length"}}),
    ],
)
def test_each_entry_comes_once_in_every_batching(talks, subset, settings, monkeypatch):
    monkeypatch.setattr(prepared, "LARGE", 1)  # so that the second rank takes what the first has cached
    subset = talks | subset | {"expand": "segments", "where": {"lang": [0, 1, 2], "length": {"max": 5}}}
    ranks = [list(mix_of(subset, rank=rank, world_size=2, **settings)) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(delivered(ranks[0] + ranks[1])) == entries_of("a", [n for n in range(201) if n % 6 < 5])


def test_packed_tokens_repeat_a_document_and_say_which_entry_each_piece_is(tmp_path):
    shards = write_rows(tmp_path, "a", [30], "parquet", lambda key, n: talk_row(key, n) | {"input_ids": [n + 1] * 3})
    pieces = []
    for row in itertools.chain(*mix_of({"shards": shards, "key": "id", "expand": "n"}, pack=9)):
        assert row["input_ids"][::3][: len(row["__key__"])].tolist() == [int(key[2:]) + 1 for key in row["__key__"]]
        pieces += [] if row["__pad__"] else zip(row["__key__"], row["__entry__"], strict=True)
    assert sorted(pieces) == entries_of("a", range(30))


def test_it_resumes_beside_a_subset_that_does_not_expand(talks, subsets):
    mixed = {"a": talks | {"expand": "n", "fields": ["n"], "weight": 9}, "one": subsets["one"] | {"fields": ["cls"]}}
    for batch in check_resume(mixed, batch_size=72, stop="total", shuffle_window=60)[0]:
        for name, entry, count in zip(batch["__subset__"], batch["__entry__"], batch["n"], strict=True):
            assert entry < count if name == "a" else entry == 0


def test_a_pass_goes_on_with_added_shards_and_not_with_other_counts(tmp_path):
    first = {"shards": write_rows(tmp_path, "a", [90, 90], "jsonl", talk_row), "key": "id", "expand": "n"}
    loader = shardmix.Loader(mix_of(first))
    start = list(itertools.islice(loader, 15))
    grown = shardmix.Loader(mix_of(first | {"shards": write_rows(tmp_path, "a", [90, 90, 40], "jsonl", talk_row)}))
    grown.load_state_dict(loader.state_dict(), adapt=True)
    assert sorted(delivered([*start, *grown])) == entries_of("a", range(220))

    write_rows(tmp_path, "a", [90, 90], "jsonl", lambda key, n: talk_row(key, n) | {"n": count_of(n + 1)})
    with pytest.raises(shardmix.StateError):
        shardmix.Loader(mix_of(first)).load_state_dict(loader.state_dict())


def spoil(sample):
    """Report what the sample held, and then change it in place."""
    found = {"intact": len(sample["segments"]) == sample["n"] and not sample["numbers"].any()}
    sample["segments"].clear()
    sample["numbers"] += 1
    return found


def test_a_transform_that_changes_one_entry_changes_no_other(tmp_path):
    table = pa.Table.from_pylist([talk_row(str(number), number) for number in range(20)])
    numbers = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((20, 2, 2), np.int32))
    pq.write_table(table.append_column("numbers", numbers), tmp_path / "a.parquet")
    write_subset(tmp_path, "b", [20], talk_files)

    def spoil_files(sample):
        return spoil(sample["json"] | {"numbers": sample["npy"]})

    rows = {"shards": tmp_path / "a.parquet", "expand": "n", "transform": spoil}
    files = {"shards": tmp_path / "b-000.tar", "expand": "cls", "transform": spoil_files, "decode": True}
    for subset in (rows, files, files | {"access": "sequential"}):
        assert [sample["intact"] for sample in mix_of(subset).samples()] == [True] * 40


def test_each_entry_has_a_crop_of_its_own(tmp_path):
    shards = write_subset(tmp_path, "a", [1], lambda *_: {"jpg": image_bytes(300, 300, "JPEG"), "cls": b"8"})
    [batch] = shardmix.Mixer(
        {"a": {"shards": shards, "expand": "cls"}}, 8, stop="down", resize=8, crop="random_resized"
    )
    assert sorted(batch["__entry__"].tolist()) == list(range(8)) and len(batch["__crop__"].unique(dim=0)) == 8


def test_a_substitute_brings_its_own_entry(tmp_path):
    def fields(key, number):
        return {"cls": b"300" if number == 0 else b"2", "txt": b"\xff" if number == 0 else b"fine"}

    subset = {"shards": write_subset(tmp_path, "a", [100], fields), "expand": "cls", "access": "sequential"}
    mix = mix_of(subset, 6, stop={"steps": 2}, on_error="substitute", decode=True)
    samples = list(mix.samples())
    assert any(sample["__substituted__"] for sample in samples)
    assert all(sample["txt"] == "fine" and sample["__entry__"] < 2 for sample in samples)


SAMPLES, SAMPLE_BYTES = 320, 30_000


def write_large(folder, kind):
    """Samples with 12 entries on average. The larger ones have more, as longer talks do."""
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 24, SAMPLES).tolist()

    def row(key, number):
        return {"cls": counts[number], "bin": rng.bytes(SAMPLE_BYTES * counts[number] // 12), "size": number % 2 + 1}

    def files(key, number):
        return {name: data if name == "bin" else b"%d" % data for name, data in row(key, number).items()}

    if kind == "parquet":
        write_rows(folder, "a", [SAMPLES // 4] * 4, kind, row, group=4)
    else:
        index(write_subset(folder, "a", [SAMPLES // 4] * 4, files), value=["size"])
    return sum(counts), sum(path.stat().st_size for path in folder.glob(f"*.{kind}"))


@pytest.fixture
def small_memory(monkeypatch):
    """The default window and buffer, both scaled down so that a test's data makes many windows."""
    monkeypatch.setattr(sizing, "WINDOW_BYTES", 2**21)
    monkeypatch.setattr(budget, "_SMALLEST_CHUNK", 2**15)
    return {"buffer_bytes": 2**22}


@pytest.mark.parametrize(
    ("kind", "access", "settings"),
    [
        ("tar", "seek", {}),
        ("tar", "sequential", {}),
        ("parquet", None, {}),
        ("tar", "seek", {"batching": "by_length", "length": "size", "batch_budget": 8, "buckets": 2}),
        ("tar", "seek", {"pack": {"length": 4, "by": "size"}, "batch_size": 2}),
    ],
)
def test_a_sample_is_fetched_once_for_all_its_entries(tmp_path, server, small_memory, kind, access, settings):
    entry_count, stored_bytes = write_large(tmp_path, kind)
    subset = {"shards": f"{server.url}/a-{{000..003}}.{kind}", "expand": "cls", "access": access}
    mix = mix_of(subset, **small_memory | settings)
    planned_bytes = mix.plan()["bytes_fetched"]
    server.log.clear()
    found = delivered(mix)
    fetched_bytes = sum(length for *_, length in server.log)
    assert len(set(found)) == len(found) == entry_count
    assert fetched_bytes < 1.3 * stored_bytes and planned_bytes == pytest.approx(fetched_bytes, rel=0.25)
    assert len(Counter(key for key, _ in found[1000:1100])) > 15  # the window has room for many samples


def test_the_advice_for_many_subsets_of_large_samples_is_a_buffer_that_holds_them(tmp_path, server, small_memory):
    write_large(tmp_path, "tar")
    subsets = {f"{n}": {"shards": f"{server.url}/a-000.tar", "expand": "cls"} for n in range(64)}
    [advice] = [
        text for text in shardmix.Mixer(subsets, 4, **small_memory).plan()["warnings"] if "buffer_bytes" in text
    ]
    assert "shuffle_window" not in advice
    enough = advice.rpartition(" ")[2].rstrip(".")
    assert shardmix.Mixer(subsets, 4, buffer_bytes=enough).plan()["read_overhead"] < 1.3


def test_a_window_that_does_not_fit_is_read_again_and_not_held(tmp_path, server, small_memory, monkeypatch):
    _, stored_bytes = write_large(tmp_path, "tar")
    held = []
    take = ReadBuffer.take
    monkeypatch.setattr(ReadBuffer, "take", lambda self, slots: held.append(self._used_bytes) or take(self, slots))
    subset = {"shards": f"{server.url}/a-{{000..003}}.tar", "expand": "cls"}
    mix = mix_of(subset, shuffle_window=10**6, **small_memory)
    report = mix.plan()
    assert report["bytes_fetched"] > 4 * stored_bytes and any("buffer_bytes" in text for text in report["warnings"])
    list(itertools.islice(mix, 100))
    assert max(held) < 1.25 * small_memory["buffer_bytes"] < stored_bytes * 0.6
