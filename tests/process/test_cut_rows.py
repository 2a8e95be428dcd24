"""fit: cut by the documents' lengths, in any format. test_cut_token_files.py has token files."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

import shardmix
from shardmix.util.arrays import overlaps
from tests.support.cut import assert_rebuilds, lines_of, rows_in, steps_with
from tests.support.resume import global_epoch, loaders, plain
from tests.support.rows import write_rows
from tests.support.tokens import END, document, ids_of, pieces_in, tokenizer

LENGTH = 32
CUT = {"length": LENGTH, "fit": "cut"}
COUNTS = [1100, 1, 300]

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def write(folder, counts=COUNTS, kind="parquet", name="a", make=document):
    return {"shards": write_rows(folder, name, counts, kind, make), "key": "id"}


def documents(counts=COUNTS, name="a", end=()):
    numbers = itertools.count()
    return [{f"{name}_{n:05}": [*ids_of(n), *end] for n in itertools.islice(numbers, count)} for count in counts]


def once(subsets, world=1, workers=0, **settings):
    return global_epoch(loaders(subsets, world, workers, **{"batch_size": 8, "stop": "once", "pack": CUT} | settings))


def tokens_by_key(batches):
    counts = Counter()
    for key, ids in itertools.chain(*map(pieces_in, batches)):
        counts[key] += len(ids)
    return counts


def test_ranges_are_cut_at_the_edges_of_runs():
    found = overlaps(np.array([0, 2, 2, 5]), np.array([1, 2, 0]), np.array([4, 5, 2]))
    assert [column.tolist() for column in found] == [[0, 2, 3, 4], [0, 2, 2, 0], [1, 0, 0, 0], [1, 2, 3, 2]]


@pytest.mark.parametrize("fit", ["best", "cut"])
@pytest.mark.parametrize("seed", range(4))
def test_every_document_can_be_rebuilt_from_the_rows(seed, fit, tmp_path):
    rng = random.Random(seed)
    length = rng.choice([1, 7, 64]) if seed else 16
    counts = [rng.choice([1, 30, 90]) for _ in range(3)]
    sizes = [
        rng.choice([0, 1, length - 1, length, length + 1, 3 * length, rng.randrange(40)]) for _ in range(sum(counts))
    ]
    starts = [0, *itertools.accumulate(sizes)]
    stored = [list(range(*bounds)) for bounds in itertools.pairwise(starts)]  # each token is its own place
    subset = write(
        tmp_path, counts, rng.choice(["parquet", "jsonl"]), make=lambda key, n: {"id": key, "input_ids": stored[n]}
    )
    batches = once({"a": subset}, rng.choice([1, 3]), pack={"length": length, "fit": fit}, seed=seed, shuffle_window=40)
    assert_rebuilds(batches, {f"a_{number:05}": ids for number, ids in enumerate(stored)})


@pytest.mark.parametrize(
    ("kind", "text", "workers"), [("parquet", False, 0), ("jsonl", True, 0), ("jsonl.gz", False, 1)]
)
def test_rows_are_each_shards_documents_end_to_end(kind, text, workers, tmp_path):
    pack = CUT | {"tokenizer": tokenizer()} if text else CUT
    batches = once({"a": write(tmp_path, kind=kind)}, 2, workers, pack=pack)
    assert sorted(rows_in(batches)) == sorted(lines_of(documents(end=[END] * text), LENGTH))


def test_rows_are_shuffled_anew_in_each_pass(tmp_path):
    subsets = {"a": write(tmp_path, kind="jsonl")}
    stored = lines_of(documents(), LENGTH)
    assert rows_in(once(subsets, shuffle=False)) == stored
    place = {str(row): number for number, row in enumerate(stored)}
    first, second = ([place[str(row)] for row in rows_in(once(subsets, seed=seed))] for seed in (0, 1))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.2
    assert abs(np.corrcoef(first, range(len(first)))[0, 1]) < 0.2
    assert np.mean(np.abs(np.diff(first)) == 1) < 0.03


@pytest.mark.parametrize("too_long", ["truncate", "drop"])
def test_where_holdout_and_too_long_choose_what_is_laid_end_to_end(too_long, tmp_path):
    subset = write(tmp_path) | {"where": {"tokens": {"min": 3}}, "holdout": 0.1}
    settings = {"batch_size": 8, "stop": "once", "too_long": too_long}
    held = tokens_by_key(shardmix.Mixer({"a": subset}, pack=LENGTH, **settings).holdout())
    mix = shardmix.Mixer({"a": subset}, pack=CUT, **settings)
    assert tokens_by_key(mix.holdout()) == held
    longest = LENGTH if too_long == "drop" else 10**6
    expected = [
        {key: ids[:LENGTH] for key, ids in shard.items() if 3 <= len(ids) <= longest and key not in held}
        for shard in documents()
    ]
    assert sorted(rows_in(mix)) == sorted(lines_of(expected, LENGTH))


def test_a_pass_goes_on_through_a_resume_a_reweight_and_more_shards(tmp_path):
    subsets = {
        "a": write(tmp_path) | {"weight": 9, "max_passes": 1},
        "b": write(tmp_path, [40], name="b") | {"weight": 1},
    }
    fewer = subsets | {"a": subsets["a"] | {"shards": sorted(map(str, tmp_path.rglob("a*.parquet")))[:2]}}
    settings = {"batch_size": 8, "stop": {"steps": 100}, "pack": CUT}
    loader = shardmix.Loader(shardmix.Mixer(fewer, **settings), history=tmp_path / "history")
    batches = list(itertools.islice(loader, 9))
    loader.reweight({"a": 3, "b": 1})
    batches += itertools.islice(loader, 9)
    state = loader.state_dict()
    [resumed] = loaders(fewer, 1, 0, **settings)
    resumed.load_state_dict(state)
    assert plain(next(iter(resumed))) == plain(next(iter(loader)))

    grown = shardmix.Loader(shardmix.Mixer(subsets, **settings), history=tmp_path / "history")
    grown.load_state_dict(state, adapt=True)
    batches += grown
    of_a = [row for row in rows_in(batches) if row[0][0].startswith("a")]
    assert sorted(of_a) == sorted(lines_of(documents(), LENGTH))
    longest = max(documents()[0].items(), key=lambda item: len(item[1]))[0]
    for key in (longest, of_a[0][0][0], "a_01100"):
        assert grown.steps_of("a", key) == steps_with(batches, key)


@pytest.mark.parametrize(("before", "after"), [(CUT, CUT | {"length": 128}), (CUT, LENGTH), (LENGTH, CUT)])
def test_after_gives_the_documents_that_no_row_had(before, after, tmp_path):
    subsets = {"a": write(tmp_path)}
    history = tmp_path / "history"
    loader = shardmix.Loader(shardmix.Mixer(subsets, batch_size=8, pack=before), history=history)
    first = list(itertools.islice(loader, 20))
    loader.save_used(tmp_path / "used")
    mix = shardmix.Mixer(subsets, batch_size=8, pack=after, stop="once", after=tmp_path / "used")
    later = shardmix.Loader(mix, history=history)
    second = list(later)
    used = tokens_by_key(first)
    lengths = {key: len(ids) for shard in documents() for key, ids in shard.items()}
    assert tokens_by_key(second) == {key: length for key, length in lengths.items() if key not in used}
    left_out = sum(lengths[key] - count for key, count in used.items())
    assert any(f"leaves out {left_out:,} tokens" in warning for warning in mix.plan()["warnings"])
    for key in (first[3]["__key__"][0][0], second[3]["__key__"][0][-1]):
        assert later.steps_of("a", key) == steps_with(first + second, key)


def test_a_corrupt_document_has_a_substitute_in_its_place(tmp_path):
    def fail_some(sample):
        if sample["__key__"].endswith("7"):
            raise shardmix.BadSample("it ends in 7")
        return sample

    [stored] = documents([200])
    settings = {"batch_size": 8, "pack": CUT, "transform": fail_some, "on_error": "substitute", "stop": "total"}
    batches = list(shardmix.Mixer({"a": write(tmp_path, [200])}, **settings))
    assert any(batch["__substituted__"].any() for batch in batches)
    for key, ids in itertools.chain(*map(pieces_in, batches)):
        assert not key.endswith("7") and str(ids)[1:-1] in str(stored[key])


def test_the_plan_and_get(tmp_path):
    mix = shardmix.Mixer({"a": write(tmp_path)}, batch_size=8, pack=CUT)
    rows = lines_of(documents(), LENGTH)
    pieces = Counter(key for row in rows for key, _ in row)
    tokens = sum(len(ids) for row in rows for _, ids in row)
    [shown] = mix.plan()["subsets"]
    assert (shown["size"], shown["documents"], shown["length"]) == (len(rows), sum(COUNTS), tokens)
    assert (shown["split"], shown["fill"]) == (sum(count > 1 for count in pieces.values()), tokens / len(rows) / LENGTH)
    assert mix.get("a", "a_00005")["input_ids"] == ids_of(5)


def test_a_state_of_the_other_fit_is_refused(tmp_path):
    subsets = {"a": write(tmp_path, [50])}
    [best], [cut] = (loaders(subsets, 1, 0, pack=pack) for pack in (LENGTH, CUT))
    with pytest.raises(shardmix.StateError, match=r"pack.fit was .* and is now cut"):
        cut.load_state_dict(best.state_dict())


@pytest.mark.parametrize(
    ("key", "message"), [({"by": "tokens"}, "cannot go with fit: cut"), ({"multiple": 4}, "Set fit: best")]
)
def test_what_cannot_be_cut_is_refused(key, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Mixer({"a": "a.parquet"}, pack=CUT | key)


def test_values_of_a_split_and_entries_are_laid_end_to_end(tmp_path):
    def row(key, number):
        return document(key, number) | {"side": number % 2, "times": 1 + number % 3}

    subset = write(tmp_path, [120], make=row) | {"split_by": "side", "expand": "times"}
    batches = once({"a": subset}, batching="per_subset", shuffle=False)
    for side in (0, 1):
        of_side = [batch for batch in batches if batch["__subset__"][0] == f"a/{side}"]
        expected = [ids_of(number) * (1 + number % 3) for number in range(side, 120, 2)]
        assert [token for row in rows_in(of_side) for _, ids in row for token in ids] == list(
            itertools.chain(*expected)
        )
