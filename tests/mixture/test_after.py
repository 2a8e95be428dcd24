"""`save_used` and `after`: a run goes on through any change, with no sample twice and none left out."""

import itertools
import json
import random
import shutil
import struct
import zlib
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xxhash import xxh3_64_intdigest

import shardmix
from shardmix.cli.used import command as used_command
from shardmix.mixture import used_collecting
from shardmix.mixture.items import packed_rows
from shardmix.plan import packing
from tests.support.data import all_keys, flat, index, write_config, write_counts, write_subset
from tests.support.resume import loaders, plain

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")

SHARD_ROWS = [300, 170, 0, 260]
KEYS = [f"{number:04}" for number in range(sum(SHARD_ROWS))]
MODES = {
    "mixed": {"batch_size": 16},
    "per_subset": {"batch_size": 7, "batching": "per_subset"},
    "unshuffled": {"batch_size": 16, "shuffle": False},
    "buckets": {"batching": "by_length", "length": "n", "batch_budget": 150, "buckets": 3},
    "rows": {"batch_size": 2, "pack": {"length": 60, "by": "n"}},
    "tokens": {"batch_size": 8, "pack": {"length": 16}},  # which splits the longer documents
}


def write_rows(path, keys, lengths):
    columns = {
        "id": pa.array(keys, pa.string()),
        "n": pa.array(lengths, pa.int64()),
        "kind": pa.array([int(key) % 3 for key in keys], pa.int64()),
        "input_ids": pa.array([[5] * length for length in lengths], pa.list_(pa.int32())),
    }
    pq.write_table(pa.table(columns), path, row_group_size=25)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder, rng, keys = tmp_path_factory.mktemp("rows"), random.Random(0), iter(KEYS)
    for shard, count in enumerate(SHARD_ROWS):
        lengths = [rng.randint(1, 30) for _ in range(count)]
        write_rows(folder / f"{shard}.parquet", list(itertools.islice(keys, count)), lengths)
    return {"shards": [str(folder / f"{shard}.parquet") for shard in range(len(SHARD_ROWS))], "key": "id"}


@pytest.fixture
def used(tmp_path):
    return tmp_path / "run.used"


def start(subset, mode="mixed", world=1, state=None, **settings):
    settings = MODES[mode] | {"stop": "once", "shuffle_window": 60} | settings
    if mode != "tokens":
        settings["collate"] = list
    return loaders(subset if "shards" not in subset else {"s": subset}, world, state=state, **settings)


def keys_in(batch):
    if isinstance(batch, dict):  # of packed tokens
        is_padding = batch["__pad__"].tolist() if "__pad__" in batch else itertools.repeat(False)
        return [key for row, pads in zip(batch["__key__"], is_padding) for key in row if not pads]
    samples = [sample for entry in batch for sample in (entry if isinstance(entry, list) else [entry])]
    real = [sample for sample in samples if not sample.get("__pad__")]
    return [
        (sample["__key__"], int(sample["__entry__"])) if "__entry__" in sample else sample["__key__"] for sample in real
    ]


def read(ranks, steps=None):
    batches = (batch for step in itertools.islice(zip(*ranks, strict=True), steps) for batch in step)
    return [key for batch in batches for key in keys_in(batch)]


def part_of_epoch(ranks, used, fraction=0.4):
    keys = read(ranks, int(len(ranks[0]) * fraction))
    ranks[-1].save_used(used)
    return keys


def others(keys, *seen):
    return sorted(set(keys).difference(*seen))


@pytest.mark.parametrize(("before", "then"), [*zip(MODES, [*MODES, "mixed"][1:]), ("tokens", "tokens")])
def test_the_first_pass_has_just_the_unused_samples_and_the_next_is_whole(rows, used, before, then):
    seen = part_of_epoch(start(rows, before, world=3), used)
    ranks = start(rows, then, world=2, after=used, seed=5)
    length = len(ranks[0])
    first = read(ranks, length - 1)
    assert ranks[0].epoch == 0
    first += read(ranks)
    assert sorted(set(first) if then == "tokens" else first) == others(KEYS, seen)
    assert set(read(ranks)) == set(KEYS)


@pytest.mark.parametrize(("mode", "steps"), [("mixed", 32), ("buckets", 75), ("rows", 66)])
def test_a_pass_that_goes_on_across_epochs_ends_before_the_next_begins(rows, used, mode, steps):
    ranks = start(rows, mode, world=2, stop={"steps": 3})
    times_seen = Counter(dict.fromkeys(KEYS, 0))
    times_seen.update(read(ranks))
    ranks[0].save_used(used)
    for step in zip(*start(rows, mode, world=3, stop={"steps": steps}, after=used)):
        for batch in step:
            times_seen.update(keys_in(batch))
            assert max(times_seen.values()) - min(times_seen.values()) <= 1
    assert min(times_seen.values()) >= 2


def test_blocked_samples_and_removed_shards_stay_used_when_they_come_back(rows, used, tmp_path):
    first = part_of_epoch(start(rows), used)
    narrowed = rows | {"shards": rows["shards"][:0:-1], "where": {"kind": [0, 1]}}
    ranks = start(narrowed, "rows", world=2, after=used)
    second = part_of_epoch(ranks, tmp_path / "second.used")
    allowed = [key for key in KEYS[300:] if int(key) % 3 < 2]
    assert sorted(second + read(ranks)) == others(allowed, first)
    assert sorted(read(start(rows, after=tmp_path / "second.used"))) == others(KEYS, first, second)


def test_a_later_pass_forgets_what_the_first_had_used(rows, used, tmp_path):
    first = part_of_epoch(start(rows, batch_size=10), used)
    [loader] = start(rows, batch_size=10, stop={"steps": 100}, after=used)
    of_next_pass = read([loader], 60)[len(KEYS) - len(first) :]
    loader.save_used(used)
    assert sorted(read(start(rows, after=used))) == others(KEYS, of_next_pass)


@pytest.mark.parametrize("shares_reads", [True, False])
@pytest.mark.parametrize("is_split_before", [True, False])
def test_split_by_may_come_or_go(rows, used, shares_reads, is_split_before):
    split = rows | {"split_by": "kind", "share_reads": shares_reads}
    before, then = (split, rows) if is_split_before else (rows, split)
    seen = part_of_epoch(start(before, "per_subset", world=2), used)
    assert sorted(read(start(then, "per_subset", after=used))) == others(KEYS, seen)


@pytest.mark.parametrize("mode", ["mixed", "buckets", "rows"])
def test_each_entry_of_expand_comes_once(rows, used, mode):
    expanded = rows | {"expand": "kind"}
    entries = [(key, entry) for key in KEYS for entry in range(int(key) % 3)]
    first = part_of_epoch(start(expanded, mode), used)
    without_expand = read(start(rows, after=used))
    assert sorted(without_expand) == others(KEYS, [key for key, _ in first])
    second = part_of_epoch(start(expanded | {"shards": rows["shards"][:0:-1]}, mode, after=used), used)
    assert sorted(first + second + read(start(expanded, after=used))) == entries


def test_changes_before_the_file_is_saved_count(rows, used):
    subsets = {"s": rows | {"shards": rows["shards"][:1], "weight": 3}, "t": rows | {"shards": rows["shards"][3:]}}
    ranks = start(subsets, world=2, stop="total")
    seen = read(ranks, 2)
    for loader in ranks:
        loader.reweight({"t": 2})
    seen += read(ranks, 2)
    subsets["s"]["shards"] = rows["shards"][:2]
    [loader] = start(subsets, stop="total")
    loader.load_state_dict(ranks[0].state_dict(), adapt=True)
    seen += read([loader], 5)
    loader.save_used(used)
    assert sorted(seen + read(start(subsets, after=used))) == KEYS


def test_a_subset_that_has_ended_gives_nothing_and_one_without_weight_keeps_its_pass(rows, used):
    subsets = {"s": rows | {"shards": rows["shards"][:1]}, "t": rows | {"shards": rows["shards"][1:]}}
    [loader] = start(subsets, "unshuffled")
    seen = read([loader], 25)
    assert set(seen) > set(KEYS[:300])
    loader.save_used(used)
    assert sorted(seen + read(start(subsets, after=used))) == KEYS

    paused = subsets | {"t": subsets["t"] | {"weight": 0}}
    [loader] = start(paused, stop={"steps": 60}, after=used)
    read([loader], 2)
    loader.save_used(used.with_name("second"))
    assert sorted(read(start({"t": subsets["t"]}, after=used.with_name("second")))) == others(KEYS, seen)
    loader.reweight({"s": 0, "t": 1})
    [resumed] = start(paused, stop={"steps": 60}, after=used, state=loader.state_dict())
    assert sorted(read([resumed], 22)[:330]) == others(KEYS, seen)


def test_fewer_documents_never_take_more_rows(tmp_path, used):
    """Two groups fill their rows exactly. Without the first two documents, a long one changes its group."""
    keys = [f"{number:04}" for number in range(2002)]
    write_rows(tmp_path / "0.parquet", keys, [{2: 10, 1001: 5, 1500: 6}.get(number, 1) for number in range(2002)])
    subset = {"shards": str(tmp_path / "0.parquet"), "key": "id"}
    [loader] = start(subset, "unshuffled", batch_size=2)
    seen = read([loader], 1)
    loader.save_used(used)
    settings = {"pack": {"length": 10, "by": "n"}, "batch_size": 1}
    assert len(start(subset | {"where": {"id": {"not_in": seen}}}, "rows", **settings)[0]) == 203
    [loader] = start(subset, "rows", after=used, **settings)
    assert len(loader) == len(start(subset, "rows", **settings)[0]) == 202
    assert sorted(read([loader])) == keys[2:]


def test_rows_that_are_packed_in_several_rounds_give_the_same_file(rows, used, monkeypatch):
    ranks = start(rows, "tokens", world=3)
    part_of_epoch(ranks, used)
    monkeypatch.setattr(packed_rows, "_ROUND_BYTES", 1)
    monkeypatch.setattr(packing, "_PIECES_AT_ONCE", 1)
    monkeypatch.setattr(used_collecting, "_ITEMS_AT_ONCE", 7)
    ranks[0].save_used(used.with_name("in-rounds"))
    assert used.with_name("in-rounds").read_bytes() == used.read_bytes()


def tokens_in(ranks, steps=None):
    batches = [batch for step in itertools.islice(zip(*ranks, strict=True), steps) for batch in step]
    real = (batch["input_ids"][~batch["__pad__"]] if "__pad__" in batch else batch["input_ids"] for batch in batches)
    return sum(int((ids == 5).sum()) for ids in real)


def test_plan_counts_the_tokens_that_begun_documents_leave_out(rows, used):
    missing = tokens_in(start(rows, "tokens"))
    for after in (None, used):
        ranks = start(rows, "tokens", world=2, after=after)
        missing -= tokens_in(ranks, 8)
        ranks[0].save_used(used)
        [loader] = start(rows, "tokens", after=used, pack={"length": 32})
        [warning] = [text for text in loader.dataset.plan()["warnings"] if "leaves out" in text]
        assert f"leaves out {missing - tokens_in([loader]):,} tokens" in warning

    part_of_epoch(start(rows, "tokens", pack={"length": 16, "too_long": "truncate"}), used)
    assert "leaves out" not in str(start(rows, "tokens", after=used)[0].dataset.plan()["warnings"])


@pytest.mark.parametrize("mode", ["mixed", "buckets", "rows"])
def test_plan_counts_the_used_samples_that_are_read_with_the_others(rows, used, mode):
    def plan(**settings):
        return start(rows, mode, shuffle_window=2000, **settings)[0].dataset.plan()

    part_of_epoch(start(rows, shuffle_window=2000), used, 0.75)  # from all over every row group
    assert plan(after=used)["read_overhead"] / plan()["read_overhead"] == pytest.approx(4, rel=0.15)
    assert "What after leaves of s lies among used samples" in str(plan(after=used)["warnings"])
    [loader] = start(rows, "unshuffled", batch_size=10)
    loader.skip(47)  # the first two shards, which are then not read at all
    loader.save_used(used)
    assert "What after leaves" not in str(plan(after=used)["warnings"])


def test_steps_tokens_and_passes_count_on(rows, used):
    subsets = {"s": rows, "t": rows}
    settings = {"stop": {"steps": 20}, "schedule": [{"step": 12, "weights": {"t": 0}}], "draws": "even"}
    ranks = start(subsets, "tokens", world=2, **settings)
    read(ranks, 10)
    ranks[0].save_used(used)
    [loader] = start(subsets, "tokens", after=used, pack={"length": 32}, **settings)
    assert loader.progress() == ranks[0].progress()
    assert len(loader) == 10
    assert [batch["__subset__"].count("t") for batch in loader] == [4, 4] + [0] * 8
    assert loader.progress()["t"]["tokens"] == 10 * 2 * 4 * 16 + 2 * 4 * 32
    assert loader.progress()["t"]["passes"] > ranks[0].progress()["t"]["passes"]
    assert len(loader) == 20
    assert len(start(subsets, "tokens", after=used, stop={"steps": 7})[0]) == 7


def test_total_ends_the_first_epoch_with_the_first_passes(rows, used):
    seen = part_of_epoch(start(rows, "per_subset", stop="total"), used)
    ranks = start(rows, "buckets", stop="total", after=used)
    assert sorted(read(ranks)) == others(KEYS, seen)
    assert sorted(read(ranks)) == KEYS


def test_later_passes_do_not_repeat_the_earlier_runs_orders(rows, used):
    ranks = start(rows)
    earlier = [read(ranks), read(ranks)]
    part_of_epoch(ranks, used)
    ranks = start(rows, after=used)
    read(ranks)
    assert read(ranks) not in earlier


@pytest.mark.parametrize(("mode", "stop"), [("mixed", "once"), ("buckets", "total"), ("rows", "once")])
def test_a_later_state_resumes_and_adapts_with_the_same_file(rows, used, mode, stop):
    seen = part_of_epoch(start(rows), used)
    settings = {"after": used, "stop": stop}
    ranks = start(rows, mode, world=2, **settings)
    at_start = ranks[0].state_dict()
    early = read(ranks, 3)
    state = json.loads(json.dumps(ranks[0].state_dict()))
    rest = read(ranks, 4)
    assert read(start(rows, mode, state=at_start, **settings), 6) == early
    settings["after"] = shutil.copy(used, used.with_name("moved"))
    assert read(start(rows, mode, state=state, **settings), 8) == rest
    for saved, before in ((at_start, []), (state, early)):
        [adapted] = start(rows, mode, lanes=3, **settings)
        adapted.load_state_dict(saved, adapt=True)
        unused = others(KEYS, seen, before)
        keys = read([adapted], 2)
        keys += read(start(rows, mode, state=adapted.state_dict(), lanes=3, **settings))
        assert set(keys) >= set(unused) and (stop == "total" or len(keys) == len(unused))
        assert not set(keys[: len(unused) - 32]) & {*seen, *before}


@pytest.mark.parametrize("stop", ["all_exhausted", {"steps": 50}])
def test_new_weights_before_the_first_step_keep_the_first_pass(rows, used, stop):
    seen = part_of_epoch(start(rows), used)
    for change in (lambda loader: loader.reweight({"s": 2}), lambda loader: loader.dataset.set_weights({"s": 2})):
        [loader] = start(rows, stop=stop, after=used)
        loader.load_state_dict(loader.state_dict())
        change(loader)
        assert not set(read([loader], 20)) & set(seen)


def test_a_state_is_refused_without_its_file_or_with_another(rows, used, tmp_path):
    [plain_run] = start(rows)
    part_of_epoch([plain_run], used)
    part_of_epoch([plain_run], tmp_path / "other", 0.1)
    state = start(rows, after=used)[0].state_dict()
    cases = [
        (state, None, "began with after. Set after"),
        (state, tmp_path / "other", "began with another file"),
        (plain_run.state_dict(), used, "no such file.*load no state"),
    ]
    for (saved, after, message), adapt in itertools.product(cases, (False, True)):
        with pytest.raises(shardmix.StateError, match=message):
            start(rows, after=after)[0].load_state_dict(saved, adapt=adapt)


def test_refusals_point_to_save_used(rows, used):
    fewer = rows | {"shards": rows["shards"][:2]}
    [loader] = start(rows)
    read([loader], 2)
    for (subset, settings), adapt in itertools.product([(fewer, {}), (rows, {"seed": 1})], (False, True)):
        with pytest.raises(shardmix.StateError, match=r"Loader.save_used"):
            start(subset, **settings)[0].load_state_dict(loader.state_dict(), adapt=adapt)

    loader.save_used(used)
    state = start(rows | {"shards": rows["shards"][:-1]}, after=used)[0].state_dict()
    with pytest.raises(shardmix.StateError, match=r"its first pass is of the samples.*save_used"):
        start(rows, after=used)[0].load_state_dict(state, adapt=True)


def test_naming_the_earlier_runs_epoch_is_refused(rows, used):
    part_of_epoch(start(rows), used)
    [loader] = start(rows, after=used)
    loader.set_epoch(3)
    with pytest.raises(shardmix.ConfigError, match="counts its epochs from 0"):
        iter(loader)


def test_a_first_epoch_without_steps_is_refused(rows, used):
    seen = part_of_epoch(start(rows), used)
    with pytest.raises(shardmix.ConfigError, match="after leaves"):
        start(rows | {"where": {"id": seen}}, after=used)


def test_spawned_workers_and_the_command_agree_with_the_loader(rows, used, tmp_path, capsys):
    settings = MODES["tokens"] | {"subsets": {"s": rows}, "stop": "once", "lanes": 2}
    loader = shardmix.Loader(shardmix.Mixer.from_config(write_config(tmp_path / "mix.json", **settings)))
    part_of_epoch([loader], used)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    used_command(str(tmp_path / "mix.json"), str(tmp_path / "state.json"), str(tmp_path / "by-command"))
    assert (tmp_path / "by-command").read_bytes() == used.read_bytes()
    assert f"at step {loader.state_dict()['next']}" in capsys.readouterr().out

    mix = shardmix.Mixer.from_config(write_config(tmp_path / "next.json", after=used.name, **settings))
    expected = list(map(plain, mix))
    used.unlink()  # workers must not depend on a file that the next save may replace
    assert list(map(plain, shardmix.Loader(mix, num_workers=1, multiprocessing_context="spawn"))) == expected
    assert mix.plan()["steps_per_rank"] == len(expected)


@pytest.fixture
def tars(tmp_path, used):
    """Saves a file for indexed tars. Returns their folder and the keys that were used."""
    shards = write_subset(tmp_path / "old", "t", [90, 90, 120])
    index(shards)
    [loader] = loaders({"t": shards}, 1, batch_size=10, stop="once")
    seen = flat(itertools.islice(loader, 15))
    loader.save_used(used)
    return tmp_path / "old", seen


def rest_of_tars(shards, used, **settings):
    return sorted(flat(shardmix.Mixer({"t": shardmix.Subset(shards, **settings)}, 10, stop="once", after=used)))


def test_shards_are_known_by_content_when_they_are_renamed(tars, used, tmp_path):
    folder, seen = tars
    write_subset(tmp_path / "new", "added", [20])
    for old, new in ((0, 1), (1, 0), (2, "other")):
        shutil.copy(folder / f"t-{old:03}.tar", tmp_path / f"new/t-{new:03}.tar")
    assert rest_of_tars(tmp_path / "new", used) == others(all_keys("t", 300) + all_keys("added", 20), seen)


def test_shards_with_only_counts_are_known_by_name_and_no_secret_is_saved(tmp_path, used, server):
    for part in "ab":
        write_subset(tmp_path / part, part, [150])
        (tmp_path / part / f"{part}-000.tar").rename(tmp_path / part / "0.tar")
        write_counts(tmp_path / part, 150)
    signed = [f"{server.url}/{part}/0.tar?X-Amz-Signature=hidden" for part in "ab"]
    [loader] = loaders({"t": signed}, 1, batch_size=10, stop="once")
    seen = flat(itertools.islice(loader, 18))
    loader.save_used(used)
    listing = zlib.decompress(used.read_bytes()[32 + struct.unpack_from("<I", used.read_bytes(), 12)[0] :])
    assert b"0.tar" in listing and b"hidden" not in listing

    moved = [str(tmp_path / part / "0.tar") for part in "ba"]
    assert rest_of_tars(moved, f"{server.url}/{used.name}") == others(all_keys("a", 150) + all_keys("b", 150), seen)
    assert rest_of_tars(moved[:1], used) == others(all_keys("b", 150), seen)

    renamed = (tmp_path / "a/0.tar").rename(tmp_path / "a/1.tar")
    write_counts(tmp_path / "a", 150)
    with pytest.raises(shardmix.StateError, match=r"a/1.tar: it may be new, or one of the earlier"):
        rest_of_tars([moved[0], str(renamed)], used)


def test_a_shard_that_has_changed_is_refused(tars, used, tmp_path):
    changed = write_subset(
        tmp_path / "new", "t", [90, 90, 120], lambda key, number: {"txt": b"longer" * (number > 200)}
    )
    with pytest.raises(shardmix.StateError, match=r"after: .*run.used: subset 't', shard .*t-000.tar: it has changed"):
        rest_of_tars(changed, used)
    with pytest.raises(shardmix.StateError, match=r"none of its shards.*rename it"):
        rest_of_tars(write_subset(tmp_path / "new", "rewritten", [300]), used)


def test_a_shard_that_may_be_one_of_several_is_refused(tmp_path, used):
    write_subset(tmp_path, "t", [40])
    copies = [str(shutil.copy(tmp_path / "t-000.tar", tmp_path / f"{name}.tar")) for name in "abc"]
    [loader] = loaders({"t": copies[:2]}, 1, batch_size=10, stop="once")
    seen = flat(itertools.islice(loader, 6))
    loader.save_used(used)
    assert len(rest_of_tars(copies[::-1], used)) == 120 - len(seen)
    with pytest.raises(shardmix.StateError, match=r"c.tar: it may be new, or one of the earlier"):
        rest_of_tars(copies[1:], used)


def with_listing(shards, bitmap=b""):
    """A file that passes its checksum."""
    sections = [zlib.compress(part) for part in (json.dumps({"shards": shards}).encode(), bitmap, b"")]
    header = {"step": 1, "steps_in_epoch": 1, "given": {}, "subsets": {"t": list(map(len, sections))}}
    packed = zlib.compress(json.dumps(header).encode())
    body = b"".join([packed, *sections])
    return struct.pack("<8sIIQQ", b"SMIXUSED", 1, len(packed), len(body), xxh3_64_intdigest(body)) + body


def test_a_bad_file_is_refused(tars, used):
    folder, _ = tars
    data = used.read_bytes()
    cases = {
        b"": "not a file from Loader.save_used",
        b'{"format": "shardmix-state", "version": 3, "epoch": 0}': "not a file from",
        data[:-1]: "cut off",
        data + b"\0": "something was appended",
        data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]: "fails its checksum",
        data[:8] + b"\2" + data[9:]: "version 2, which needs a newer",
        data[:12] + b"\1" + data[13:]: "corrupt",
        data[:16] + struct.pack("<Q", 2**50) + data[24:]: "limits.decompressed_bytes",
        with_listing([[["a"], 2**39, 0, -1]]): "limits.decompressed_bytes",
        with_listing([[["a"], 8, 0, -1]], bytes(2**22)): "unpacks to more than 1 bytes",
        with_listing([[["a"], 80, 0, -1]], b"\0"): "does not fit its shards",
        with_listing([[[], -1, 0, -1]]): "corrupt: shards.0",
    }
    for content, message in cases.items():
        used.write_bytes(content)
        with pytest.raises(shardmix.StateError, match=f"after: .*run.used: .*{message}"):
            rest_of_tars(folder, used)
    with pytest.raises(shardmix.DataError, match=r"after: .*absent: there is no such file"):
        rest_of_tars(folder, used.with_name("absent"))
    with pytest.raises(shardmix.ConfigError, match="not a command"):
        rest_of_tars(folder, "pipe:cat run.used")
