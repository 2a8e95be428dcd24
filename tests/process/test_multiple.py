"""`pack.multiple` pads each piece, and the plan knows of that padding."""

import itertools

import pytest

import shardmix
from tests.support.resume import check_resume, global_epoch, loaders, plain
from tests.support.rows import write_rows

LENGTH, MULTIPLE, COUNT = 32, 8, 150
PACK = {"length": LENGTH, "multiple": MULTIPLE}
ARRAYS = ("input_ids", "position_ids", "sequence_ids", "labels")

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def ids_of(number):
    """Each token says which document it is from, and where it stands there. Some are longer than a row."""
    return list(range(100 * number + 1, 100 * number + 2 + number**2 % 41))


def subset(folder, name="a", count=COUNT, **settings):
    shards = write_rows(folder, name, [count], "parquet", lambda key, n: {"id": key, "input_ids": ids_of(n)})
    return {"shards": shards, "key": "id", **settings}


def pieces_of(batches, multiples=None):
    """The key and the ids of each piece. It checks the four arrays against what the pieces call for."""
    for batch in batches:
        for row, (name, keys) in enumerate(zip(batch["__subset__"], batch["__key__"])):
            multiple = (multiples or {}).get(name, MULTIPLE)
            tokens = list(zip(*(batch[array][row] for array in ARRAYS)))
            expected = []
            for number, key in enumerate(keys):
                ids = [token for token, _, sequence, _ in tokens if sequence == number]
                expected += [(token, at, number, token if at else -100) for at, token in enumerate(ids)]
                expected += [(0, len(ids) + at, -1, -100) for at in range(-len(ids) % multiple)]
                if "__pad__" not in batch or not batch["__pad__"][row]:
                    yield key, ids
            assert tokens == expected + [(0, at, -1, -100) for at in range(LENGTH - len(expected))]


def tokens_of(pieces):
    return sorted(itertools.chain.from_iterable(ids for _, ids in pieces))


@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_a_pass_has_each_token_once_and_the_planned_fill(tmp_path, too_long):
    settings = {"pack": PACK | {"too_long": too_long}, "batch_size": 1, "stop": "total"}
    [loader] = loaders({"a": subset(tmp_path)}, 1, **settings)
    [planned], length = loader.dataset.plan()["subsets"], len(loader)
    batches = global_epoch([loader])
    tokens = tokens_of(pieces_of(batches))
    longest = LENGTH if too_long == "truncate" else None
    assert tokens == [token for number in range(COUNT) for token in ids_of(number)[:longest]]
    assert len(batches) == length
    assert planned["fill"] == pytest.approx(len(tokens) / (length * LENGTH))
    assert 0.75 < planned["fill"] < 0.9


def test_every_segment_of_a_flat_row_is_a_multiple(tmp_path):
    for batch in shardmix.Mixer({"a": subset(tmp_path)}, 4, pack=PACK):
        flat = shardmix.flatten(batch, shift_labels=True)
        assert not (flat["cu_seqlens"] % MULTIPLE).any()
        for start, stop in itertools.pairwise(flat["cu_seqlens"].tolist()):
            real = int((flat["sequence_ids"][0, start:stop] >= 0).sum())
            ids = flat["input_ids"][0, start : start + real].tolist()
            assert ids == list(range(ids[0], ids[0] + real)) if real else stop % LENGTH == 0
            assert flat["labels"][0, start:stop].tolist() == ids[1:] + [-100] * (stop - start - len(ids[1:]))


def test_subsets_may_differ_and_resume_exactly(tmp_path):
    subsets = {"a": subset(tmp_path, count=24), "b": subset(tmp_path, "b", 16, pack={"multiple": 1})}
    first, _ = check_resume(subsets, pack=PACK, batch_size=2)
    assert len(list(pieces_of(first, {"b": 1}))) > 30


@pytest.mark.parametrize(
    "saved, now, message",
    [
        (1, 8, "pack.multiple was not set and is now 8"),
        (8, 4, "pack.multiple was 8 and is now 4"),
        (8, 1, "pack.multiple was 8 and is now not set"),
    ],
)
def test_a_state_of_another_multiple_is_refused(tmp_path, saved, now, message):
    subsets = {"a": subset(tmp_path)}
    [loader] = loaders(subsets, 1, pack=PACK | {"multiple": saved})
    with pytest.raises(shardmix.StateError, match=message):
        loaders(subsets, 1, state=loader.state_dict(), pack=PACK | {"multiple": now})


def test_the_cached_rows_of_one_multiple_do_not_serve_another(tmp_path, monkeypatch):
    subsets = {"a": subset(tmp_path)}

    def lengths():
        return [len(shardmix.Mixer(subsets, 1, pack=PACK | {"multiple": multiple})) for multiple in (1, 8, 32)]

    expected = lengths()
    monkeypatch.setattr("shardmix.catalog.selecting.prepared.LARGE", 1)
    assert lengths() == expected == sorted(set(expected))


def test_after_gives_the_other_documents_under_another_multiple(tmp_path):
    subsets, used = {"a": subset(tmp_path, pack={"too_long": "drop"})}, tmp_path / "used"
    [loader] = loaders(subsets, 1, pack=PACK, batch_size=2)
    first = [plain(batch) for batch in itertools.islice(loader, 15)]
    loader.save_used(used)
    rest = global_epoch(loaders(subsets, 1, pack=PACK | {"multiple": 4}, batch_size=2, after=used, stop="once"))
    tokens = tokens_of([*pieces_of(first), *pieces_of(rest, {"a": 4})])
    assert tokens == [token for ids in map(ids_of, range(COUNT)) if len(ids) <= LENGTH for token in ids]


def test_a_history_gives_the_rows_of_an_earlier_multiple(tmp_path):
    subsets, used, history = {"a": subset(tmp_path)}, tmp_path / "used", tmp_path / "history.jsonl"
    keys = []
    for multiple, after in [(8, None), (1, used)]:
        mix = shardmix.Mixer(subsets, 2, pack=PACK | {"multiple": multiple}, after=after)
        loader = shardmix.Loader(mix, history=history)
        keys += [list(itertools.chain(*batch["__key__"])) for batch in itertools.islice(loader, 5)]
        loader.save_used(used if after is None else tmp_path / "later")
    for key in {*keys[0], *keys[4], *keys[9]}:
        assert loader.steps_of("a", key) == [step for step in range(10) if key in keys[step]]


@pytest.mark.parametrize(
    "pack, of_subset, message",
    [
        ({"multiple": 5}, None, "length is 32, which is no multiple of 5"),
        ({}, {"multiple": 64}, "subsets.a.pack.*no multiple of 64"),
        ({"multiple": 0}, None, "multiple"),
        ({"by": "n"}, None, "cannot go with multiple"),
        ({"isolate": False}, None, "would attend to the padding"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, pack, of_subset, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Mixer({"a": subset(tmp_path, pack=of_subset)}, 1, pack=PACK | pack)
