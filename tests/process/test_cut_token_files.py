"""fit: cut on token files, which starts from their sizes. test_cut_rows.py has the other formats."""

import itertools
import os
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import shardmix
from shardmix.formats.tokens.arrays import ArrayFile
from shardmix.report.past import Past
from tests.support import token_files
from tests.support.cut import assert_rebuilds, lines_of, rows_in, steps_with
from tests.support.data import index, write_config
from tests.support.resume import check_resume, global_epoch, loaders, plain
from tests.support.rows import write_rows
from tests.support.tokens import END, document, tokenizer

LENGTH = 32
CUT = {"length": LENGTH, "fit": "cut"}
COUNTS = [700, 1, 200]

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def numbered(sizes_of_files):
    """Documents of these sizes, in which each token is its own place."""
    tokens = itertools.count()
    return [[list(itertools.islice(tokens, size)) for size in sizes] for sizes in sizes_of_files]


def write(folder, layout="megatron", files=None, **options):
    """Return a subset, and each file's documents by their keys."""
    files = files or numbered([list(map(len, token_files.documents(count))) for count in COUNTS])
    subset = token_files.write_subset(folder / "tokens", layout, files, **options)
    name = token_files.LAYOUTS[layout][1] + ".bin" * (layout == "megatron")
    keyed = [{f"{name.format(f'{file:04}')}:{n}": ids for n, ids in enumerate(docs)} for file, docs in enumerate(files)]
    return subset, keyed


def once(subset, world=1, workers=0, **settings):
    return global_epoch(
        loaders({"a": subset}, world, workers, **{"batch_size": 8, "stop": "once", "pack": CUT} | settings)
    )


def tokens_in(batches):
    return [token for row in rows_in(batches) for _, ids in row for token in ids]


def keys_in(batches):
    return {key for row in rows_in(batches) for key, _ in row}


def samples_in(loader, step):
    """What `shardmix plan --step` shows."""
    run = loader._holder.state
    if loader._history:
        loader._history.scan()
    return Past(run.mixture, run.mark, loader._history, {} if loader._history else loader._recorder.kept).samples_in(
        step
    )


def merged(shards):
    return {key: ids for shard in shards for key, ids in shard.items()}


@pytest.mark.parametrize("fit", ["best", "cut"])
@pytest.mark.parametrize("seed", range(6))
def test_every_document_can_be_rebuilt_from_the_rows_of_both_sides(seed, fit, tmp_path):
    rng = random.Random(seed)
    length = rng.choice([1, 7, 64]) if seed else 16
    choices = [0, 1, length - 1, length, length + 1, 3 * length, 5, 11]
    files = numbered([[1, *rng.choices(choices, k=rng.choice([0, 30, 90]))] for _ in range(3)] + [[9] * 20])
    subset, shards = write(tmp_path, token_files.WITH_DOCUMENTS[seed % 3], files)
    settings = {"pack": {"length": length, "fit": fit}, "seed": seed, "shuffle_window": 40, "holdout": seed % 2 * 0.3}
    batches = once(subset, rng.choice([1, 3]), **settings)
    if settings["holdout"]:
        batches += shardmix.Mixer({"a": subset}, batch_size=8, **settings).holdout()
    assert_rebuilds(batches, merged(shards))


@pytest.mark.parametrize(
    ("layout", "is_remote", "workers"), [("megatron", True, 0), ("olmo", False, 1), ("datatrove", False, 0)]
)
def test_rows_are_each_files_documents_end_to_end(layout, is_remote, workers, tmp_path, server):
    subset, shards = write(tmp_path, layout)
    if is_remote:
        subset["shards"] = f"{server.url}/tokens/part_{{0000..0002}}_text_document.idx"
    assert sorted(rows_in(once(subset, 2, workers))) == sorted(lines_of(shards, LENGTH))


def test_a_transform_or_a_selection_gets_documents_and_the_same_rows(tmp_path):
    subset, shards = write(tmp_path)
    assert rows_in(once(subset, shuffle=False, transform=dict)) == lines_of(shards, LENGTH)
    blocked = list(shards[0])[3]
    del shards[0][blocked]
    assert rows_in(once(subset | {"where": {"__key__": {"not_in": [blocked]}}}, shuffle=False)) == lines_of(
        shards, LENGTH
    )

    mix = shardmix.Mixer({"a": subset}, batch_size=8, stop="once", pack=CUT)
    mix.update_indices("a", list(shards[2]))
    assert sorted(rows_in(mix)) == sorted(lines_of(shards[2:], LENGTH))


@pytest.mark.parametrize("transform", [None, dict])
def test_token_files_share_batches_with_texts(transform, tmp_path):
    subset, shards = write(tmp_path, files=[token_files.documents(90)])
    text = {"shards": write_rows(tmp_path, "text", [90], "parquet", document), "transform": transform, "key": "id"}
    mix = shardmix.Mixer({"a": subset, "text": text}, batch_size=8, stop="once", pack=CUT | {"tokenizer": tokenizer()})
    batches = list(mix)
    shards.append({f"text_{number:05}": ids for number, ids in enumerate(shards[0].values())})
    assert sorted(rows_in(batches)) == sorted(lines_of(shards, LENGTH))
    assert any(len(set(batch["__subset__"])) == 2 for batch in batches)


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("known", [{}, {"end_token": END}, {"tokenizer": tokenizer()}])
@pytest.mark.parametrize("layout", ["nanogpt", "llm.c"])
def test_without_a_list_of_documents_pieces_end_at_a_known_end_token(layout, known, transform, tmp_path):
    subset, shards = write(tmp_path, layout, [token_files.documents(60), token_files.documents(9, 60)])
    expected = [[ids for _, ids in row] for row in lines_of(shards, LENGTH)]
    if not known:
        expected = [[list(itertools.chain(*row))] for row in expected]
    found = rows_in(once(subset, pack=CUT | known, transform=transform))
    assert sorted([ids for _, ids in row] for row in found) == sorted(expected)


def test_a_mask_gives_the_labels(tmp_path):
    files = numbered([[5, 70, 9] * 40])
    subset, _ = write(tmp_path, "olmo", files, masks=token_files.masks_of(files[0]))
    is_trained = np.concatenate(token_files.masks_of(files[0]))
    for batch in shardmix.Mixer({"a": subset}, batch_size=8, stop="once", pack=CUT, holdout=0.2):
        ids, positions, sequences = (batch[name].numpy() for name in ("input_ids", "position_ids", "sequence_ids"))
        expected = np.where(is_trained[ids] & (positions > 0) & (sequences >= 0), ids, -100)
        assert np.array_equal(batch["labels"], expected)


@pytest.mark.parametrize("layout", token_files.WITH_DOCUMENTS)
def test_a_start_opens_only_the_first_file(layout, tmp_path, monkeypatch):
    subset, shards = write(tmp_path, layout)
    opened, open_file = set(), ArrayFile.__init__

    def note(file, storage, url, *args, **options):
        opened.add(Path(url).name)
        open_file(file, storage, url, *args, **options)

    monkeypatch.setattr(ArrayFile, "__init__", note)
    for path in (tmp_path / "tokens").glob("*0002*.csv.gz"):
        path.write_bytes(b"never read")
    mix = shardmix.Mixer({"a": subset}, batch_size=1, stop="once", pack=CUT)
    assert len(mix) == len(lines_of(shards, LENGTH))
    assert opened and all("0000" in name for name in opened)


def test_a_file_of_100_gb_is_divided_among_all_lanes(tmp_path):
    path = tmp_path / "huge.bin"
    path.touch()
    os.truncate(path, 10**11)
    subsets = {"a": {"shards": str(path), "format": "tokens", "dtype": "uint16"}}
    mix = shardmix.Mixer(
        subsets, pack={"length": 4096, "fit": "cut"}, batch_size=2, world_size=256, rank=3, shuffle_window=64
    )
    assert mix.plan()["subsets"][0]["size"] == -(-(10**11) // 2 // 4096)
    loader = shardmix.Loader(mix)
    places = [int(key.split(":")[1]) for [key] in next(iter(loader))["__key__"]]
    step = [sample["index"] for sample in samples_in(loader, 0)]
    assert set(places) <= set(step) and np.histogram(step, 8, (0, 10**11 // 2**15))[0].min() > 20


def test_resume_is_exact(tmp_path):
    subset, _ = write(tmp_path, files=numbered([[13] * 60, [70] * 4]))
    check_resume({"a": subset | {"holdout": 0.2}}, batch_size=3, pack=CUT, stop="total")


def test_both_fits_hold_out_the_same_documents(tmp_path):
    subset, shards = write(tmp_path)
    best, cut = (
        shardmix.Mixer({"a": subset}, batch_size=8, stop="once", pack=pack, holdout=0.1) for pack in (LENGTH, CUT)
    )
    held = keys_in(best.holdout())
    sides = [
        [{key: ids for key, ids in shard.items() if (key in held) == side} for shard in shards]
        for side in (False, True)
    ]
    assert [sorted(rows_in(mix)) for mix in (cut, cut.holdout())] == [sorted(lines_of(side, LENGTH)) for side in sides]
    assert cut.plan()["subsets"][0]["held_out"] == len(held)
    with pytest.raises(shardmix.ConfigError, match="would train on samples that subset 'b' holds out"):
        shardmix.Mixer({"a": subset, "b": subset | {"holdout": 0.1, "pack": {"fit": "best"}}}, pack=CUT)


def test_a_pass_goes_on_through_a_reweight_and_more_files(tmp_path):
    subset, shards = write(tmp_path)
    subset |= {"holdout": 0.1, "max_passes": 1, "weight": 9}
    other = token_files.write_subset(tmp_path / "other", "nanogpt", [token_files.documents(30)]) | {"weight": 1}
    fewer = subset | {"shards": f"{subset['shards']}/part_000[01]*.idx"}
    settings = {"batch_size": 8, "stop": {"steps": 70}, "pack": CUT}
    loader = shardmix.Loader(shardmix.Mixer({"a": fewer, "b": other}, **settings), history=tmp_path / "history")
    batches = list(itertools.islice(loader, 9))
    loader.reweight({"a": 3, "b": 1})
    batches += itertools.islice(loader, 9)
    grown = shardmix.Loader(shardmix.Mixer({"a": subset, "b": other}, **settings), history=tmp_path / "history")
    grown.load_state_dict(loader.state_dict(), adapt=True)
    batches += grown
    of_a = [row for row in rows_in(batches) if "document" in row[0][0]]
    assert sorted(of_a) == sorted(rows_in(once(subset | {"weight": None})))
    for key in list(shards[0])[:12]:
        assert grown.steps_of("a", key) == steps_with(batches, key)


def run_in_stages(subset, packs, folder):
    """Take some steps under each pack but the last, which ends the pass. Return each stage's batches."""
    stages, after = [], None
    for number, pack in enumerate(packs):
        mix = shardmix.Mixer({"a": subset}, batch_size=4, pack=pack, stop="once", after=after, seed=number)
        loader = shardmix.Loader(mix, history=folder / "history")
        stages.append(list(itertools.islice(loader, 12 if number + 1 < len(packs) else None)))
        loader.save_used(after := folder / f"{number}.used")
    return stages, mix, loader


def check_history(loader, stages, shards):
    batches = list(itertools.chain(*stages))
    for stage in stages:
        for key in stage[1]["__key__"][0][:2]:
            assert loader.steps_of("a", key) == steps_with(batches, key)
    for step in (0, len(stages[0]), len(batches) - 2):
        traced = [
            (each["key"], merged(shards)[each["key"]][each["start"] : each["stop"]])
            for each in samples_in(loader, step)
        ]
        assert traced == list(itertools.chain(*rows_in([batches[step]])))


def test_after_goes_on_in_other_rows_without_losing_a_token(tmp_path):
    subset, shards = write(tmp_path)
    subset["holdout"] = 0.1
    stages, _, loader = run_in_stages(subset, [CUT, CUT | {"length": 100}, CUT | {"length": 48}], tmp_path)
    assert sorted(tokens_in(itertools.chain(*stages))) == sorted(tokens_in(once(subset)))
    check_history(loader, stages, shards)


def test_after_gives_nothing_more_of_a_subset_whose_pass_has_ended(tmp_path):
    subset, _ = write(tmp_path)
    small = token_files.write_subset(tmp_path / "small", "nanogpt", [token_files.documents(9)])
    subsets = {"a": subset, "small": small | {"max_passes": 1}}
    loader = shardmix.Loader(shardmix.Mixer(subsets, batch_size=8, pack=CUT, stop="total"))
    list(itertools.islice(loader, 5))
    assert loader.progress()["small"]["passes"] == 1
    loader.save_used(tmp_path / "used")
    later = shardmix.Mixer(subsets, batch_size=8, pack=CUT | {"length": 64}, stop="once", after=tmp_path / "used")
    assert {name for batch in pickle.loads(pickle.dumps(later)) for name in batch["__subset__"]} == {"a"}


@pytest.mark.parametrize("packs", [(CUT, LENGTH), (LENGTH, CUT), (CUT, LENGTH, CUT)])
def test_after_goes_on_under_the_other_fit(packs, tmp_path):
    subset, shards = write(tmp_path)
    stages, mix, loader = run_in_stages(subset, packs, tmp_path)
    used = keys_in(itertools.chain(*stages[:-1]))
    assert_rebuilds(stages[-1], {key: ids for key, ids in merged(shards).items() if key not in used})
    delivered = Counter(tokens_in(itertools.chain(*stages)))
    left_out = sum(map(len, merged(shards).values())) - len(delivered)
    assert max(delivered.values()) == 1
    assert any(f"leaves out {left_out:,} tokens" in warning for warning in mix.plan()["warnings"])
    check_history(loader, stages, shards)


def test_after_finds_files_that_were_moved_added_or_left_out(tmp_path):
    subset, shards = write(tmp_path)
    first, second, third = sorted(map(str, Path(subset["shards"]).glob("*.idx")))
    tokens, after = [], None
    for number, (files, steps) in enumerate(
        [([first, second], 9), ([third, second], 2), ([third, first, second], None)]
    ):
        loader = shardmix.Loader(shardmix.Mixer({"a": files}, batch_size=8, pack=CUT, stop="once", after=after))
        tokens += tokens_in(itertools.islice(loader, steps))
        loader.save_used(after := tmp_path / f"{number}.used")
    assert sorted(tokens) == list(itertools.chain(*merged(shards).values()))
    token_files.write_megatron(first.removesuffix(".idx"), token_files.documents(9))
    with pytest.raises(shardmix.StateError, match="has changed since the used samples were saved"):
        shardmix.Mixer({"a": subset}, pack=CUT, after=after)


def test_substitutes_for_a_corrupt_file_are_never_held_out(tmp_path):
    subset, shards = write(tmp_path)
    settings = {"batch_size": 8, "pack": CUT, "holdout": 0.3, "stop": "total"}
    held = set(tokens_in(shardmix.Mixer({"a": subset}, **settings).holdout()))
    mix = shardmix.Mixer({"a": subset}, on_error="substitute", **settings)
    strict = shardmix.Mixer({"a": subset}, **settings)
    os.truncate(tmp_path / "tokens" / "part_0002_text_document.idx", 100)
    batches = list(mix)
    assert any(batch["__substituted__"].any() for batch in batches)
    assert held.isdisjoint(tokens_in(batches))
    for key, ids in itertools.chain(*rows_in(batches)):
        assert set(ids) <= set(merged(shards[:2])[key])
    with pytest.raises(shardmix.DataError, match="part_0002_text_document"):
        list(strict)


def test_a_file_that_the_first_does_not_stand_for_is_refused(tmp_path):
    subset, _ = write(tmp_path)
    token_files.write_megatron(tmp_path / "tokens" / "wide", token_files.documents(9), "int32")
    with pytest.raises(
        shardmix.ConfigError, match=r"wide.bin: it has tokens of int32, .* first file has tokens of uint16"
    ):
        once(subset, on_error="substitute")
    os.truncate(tmp_path / "tokens" / "wide.bin", 0)
    with pytest.raises(shardmix.DataError, match=r"wide\.bin"):
        shardmix.Mixer({"a": subset}, pack=CUT)


def test_get_the_plan_and_an_index(tmp_path):
    subset, shards = write(tmp_path)
    best, cut = (shardmix.Mixer({"a": subset}, batch_size=8, stop="once", pack=pack) for pack in (LENGTH, CUT))
    key = list(shards[2])[77]
    assert cut.get("a", key) == best.get("a", key) and cut.get("a", key)["input_ids"] == shards[2][key]
    with pytest.raises(shardmix.ConfigError, match="has no sample with the key"):
        cut.get("a", key + "00")

    rows = lines_of(shards, LENGTH)
    [shown] = cut.plan()["subsets"]
    assert (shown["size"], shown["documents"], shown["length"]) == (len(rows), None, len(tokens_in(cut)))
    assert f"{shown['length']:,}" in repr(cut.plan())

    loader = shardmix.Loader(cut)
    next(iter(loader))
    state = loader.state_dict()
    config = write_config(tmp_path / "mix.yaml", subsets={"a": subset}, pack=CUT)
    index(config)
    assert once(subset, state=state) == list(map(plain, loader))


def test_a_state_is_refused_once_the_subset_goes_by_its_documents(tmp_path):
    subset, _ = write(tmp_path)
    [by_size] = loaders({"a": subset}, 1, pack=CUT)
    with pytest.raises(shardmix.StateError, match="was cut by their sizes and now goes by its documents"):
        loaders({"a": subset}, 1, state=by_size.state_dict(), pack=CUT, transform=dict)


@pytest.mark.parametrize("holdout", [0, 0.01])
def test_remote_tokens_are_read_about_once_in_as_many_requests_as_planned(holdout, tmp_path, server):
    lengths = np.random.default_rng(0).integers(1, 1400, 12_000)
    (tmp_path / "a.idx").write_bytes(token_files.megatron_index(lengths))
    (tmp_path / "a.bin").write_bytes(bytes(2 * lengths.sum()))
    pack = {"length": 4096, "fit": "cut"}
    settings = {"pack": pack, "holdout": holdout, "stop": "once", "lanes": 16, "rank": 1, "world_size": 16}
    mix = shardmix.Mixer({"a": f"{server.url}/a.idx"}, 8, **settings)
    loader = shardmix.Loader(mix)
    server.forget()
    delivered = sum(2 * batch["input_ids"].numel() for batch in loader)
    stats = loader.stats()
    assert server.bytes_sent(".bin") < 1.3 * delivered
    assert 0.4 < stats["requests"] / mix.plan()["requests"] < 1.5
