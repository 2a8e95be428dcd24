import contextlib
import io
import json
import random
import re
import threading
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

import shardmix
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.values import engine
from shardmix.torch import workers
from tests.support.data import cli_json, image_bytes, index, shardmix_cli, write_config, write_subset
from tests.support.resume import check_resume, global_epoch, loaders
from tests.support.rows import KINDS, write_file, write_rows
from tests.support.tokens import END, by_function, document, ids_of, pieces_in, tokenizer

LENGTH = 48


def packing(**pack):
    return {"pack": {"length": LENGTH, "tokenizer": tokenizer(), **pack}}


def subset(folder, name, counts, kind="parquet", mean=12):
    if kind == "tar":
        shards = write_subset(folder, name, counts, lambda key, n: {"txt": document(key, n, mean)["text"].encode()})
        return {"shards": shards, "fields": {"text": "txt"}}
    return {
        "shards": write_rows(folder, name, counts, kind, lambda key, n: document(key, n, mean), group=200),
        "key": "id",
    }


def assert_each_once(batches, counts, end=(END,)):
    """Every document's pieces, and no others."""
    found = defaultdict(list)
    for key, ids in (piece for batch in batches for piece in pieces_in(batch)):
        found[key].append(ids)
    expected = {f"{name}_{n:05}": [*ids_of(n), *end] for name, count in counts.items() for n in range(count)}
    assert found.keys() == expected.keys()
    for key, ids in expected.items():
        assert sorted(found[key]) == sorted(ids[start : start + LENGTH] for start in range(0, len(ids), LENGTH))


@pytest.mark.parametrize("seed", range(4))
def test_the_documents_in_the_rows_of_a_pass_are_the_tokenized_originals(seed, server, tmp_path):
    rng, subsets, counts = random.Random(seed), {}, {}
    for name, kind in zip("ab", rng.sample([*KINDS, "tar"], 2)):
        shards = [rng.choice([0, 1, 300, 2100]), rng.randint(1, 500)]
        subsets[name], counts[name] = subset(tmp_path, name, shards, kind), sum(shards)
        subsets[name]["shards"] = subsets[name]["shards"].replace(
            str(tmp_path), rng.choice([str(tmp_path), server.url])
        )
    settings = {"batch_size": rng.choice([3, 16]), "shuffle_window": rng.choice([None, 200]), "shuffle": seed != 0}
    settings["batching"] = rng.choice(["mixed", "per_subset"])
    assert_each_once(global_epoch(loaders(subsets, rng.randint(1, 3), stop="once", **settings, **packing())), counts)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_stored_ids_and_a_function(kind, tmp_path):
    subsets = {"a": subset(tmp_path, "a", [150], kind)}
    batches = list(shardmix.Mixer(subsets, 4, stop="once", pack={"length": LENGTH}))
    assert_each_once(batches, {"a": 150}, end=())
    assert {(batch["labels"].dtype, batch["labels"].shape[1]) for batch in batches} == {(torch.int64, LENGTH)}
    assert_each_once(shardmix.Mixer(subsets, 4, stop="once", pack={"length": LENGTH, "end_token": 7}), {"a": 150}, [7])
    mix = shardmix.Mixer(subsets, 4, stop="once", transform=dict, **packing(tokenizer=by_function, end_token=7))
    assert_each_once([shardmix.collate(list(mix.samples()))], {"a": 150}, [7])


def test_rows_resume_on_other_ranks_and_in_forked_workers(tmp_path):
    subsets = {"a": subset(tmp_path, "a", [900, 500]), "b": subset(tmp_path, "b", [200], "jsonl.zst")}
    check_resume(subsets, batch_size=40, stop="total", shuffle_window=400, **packing())


def test_weights_are_shares_of_tokens_whatever_the_documents_lengths(tmp_path):
    shares = {"a": 0.45, "b": 0.45, "c": 0.1}
    subsets = {
        n: subset(tmp_path, n, [count], mean=mean) | {"weight": shares[n]}
        for n, count, mean in zip("abc", (2000, 200, 1000), (6, 200, 3))
    }
    mix, tokens = shardmix.Mixer(subsets, 20, stop={"steps": 60}, draws="even", pack={"length": 128}), Counter()
    for batch in mix:
        for name, sequences in zip(batch["__subset__"], batch["sequence_ids"]):
            tokens[name] += int((sequences >= 0).sum())
    for row in mix.plan()["subsets"]:
        assert tokens[row["name"]] / tokens.total() == pytest.approx(shares[row["name"]], abs=0.01)
        assert row["length_per_epoch"] == pytest.approx(tokens[row["name"]], rel=0.01)


def test_no_token_repeats_through_a_schedule_a_reweight_and_added_shards(tmp_path):
    def loader(shards, batch_size):
        subsets = {"a": own | {"shards": f"{tmp_path}/a-{{000..00{shards - 1}}}.parquet"}, "b": other}
        schedule = [{"step": 3, "weights": {"b": 2}}]
        return shardmix.Loader(shardmix.Mixer(subsets, batch_size, stop="never", schedule=schedule, **packing()))

    own, other = subset(tmp_path, "a", [1200, 400]), subset(tmp_path, "b", [3000], "jsonl")
    first = loader(1, 8)
    batches = [batch for _, batch in zip(range(6), first)]
    first.reweight({"a": 5})
    batches += [batch for _, batch in zip(range(6), first)]
    second = loader(2, 1)
    second.load_state_dict(first.state_dict(), adapt=True)
    second.reweight({"b": 0})
    left = second.dataset.plan()["subsets"][0]["size"] - sum(batch["__subset__"].count("a") for batch in batches)
    batches += [batch for _, batch in zip(range(left), second)]
    of_a = [
        {name: own[row : row + 1] for name, own in batch.items()}
        for batch in batches
        for row, name in enumerate(batch["__subset__"])
        if name == "a"
    ]
    assert_each_once(of_a, {"a": 1600})


@pytest.mark.quick
def test_documents_that_are_too_long(tmp_path):
    subsets, lengths = {"a": subset(tmp_path, "a", [200])}, [len(ids_of(number)) for number in range(200)]
    long = sum(length > LENGTH for length in lengths)
    for rule, count, tokens in [
        ("split", "split", sum(lengths)),
        ("truncate", "truncated", sum(min(length, LENGTH) for length in lengths)),
        ("drop", "dropped", sum(length for length in lengths if length <= LENGTH)),
    ]:
        with pytest.warns(match=f"{long} of 200 samples are left out") if rule == "drop" else contextlib.nullcontext():
            mix = shardmix.Mixer(subsets, 4, stop="once", pack={"length": LENGTH, "too_long": rule})
        [row] = mix.plan()["subsets"]
        assert (row[count], row["length"], row["fill"]) == (long, tokens, tokens / row["size"] / LENGTH) and long
        assert sum(len(ids) for batch in mix for _, ids in pieces_in(batch)) == tokens
    with pytest.raises(shardmix.DataError, match=r"sample 'a_\d+': its length is \d+, above pack.length \(48\)"):
        shardmix.Mixer(subsets, pack=LENGTH, too_long="error")


def test_a_damaged_document_is_substituted_in_its_place(tmp_path):
    def refuse(sample):
        if sample["__key__"] == "a_00007":
            raise shardmix.BadSample("no")
        return sample

    subsets = {"a": subset(tmp_path, "a", [40])}
    settings = {"transform": refuse, "on_error": "substitute", **packing()}
    with pytest.warns(shardmix.ShardmixWarning, match="a_00007"):
        batches = list(shardmix.Mixer(subsets, 2, stop="total", drop_last=False, **settings))
    flagged = [keys for batch in batches for keys, flag in zip(batch["__key__"], batch["__substituted__"]) if flag]
    assert len(flagged) == 1 and "a_00007" not in {key for batch in batches for key, _ in pieces_in(batch)}
    keys = [
        key
        for batch in shardmix.Mixer(subsets, 2, stop="once", **settings)
        for key, ids in pieces_in(batch)
        if ids[-1] == END
    ]
    assert sorted(keys) == [f"a_{number:05}" for number in range(40) if number != 7]


def test_counts_are_kept_by_tokenizer_and_a_wrong_one_is_an_error(tmp_path, cache, monkeypatch):
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    own = subset(tmp_path, "a", [30, 30], "jsonl")
    config = write_config(
        tmp_path / "mix.json", subsets={"a": own}, stop="once", pack={"length": LENGTH, "tokenizer": "tokenizer.json"}
    )
    shardmix_cli("index", config)
    monkeypatch.setattr(prepared, "LARGE", 10)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "gather", None)
        assert_each_once(mix := shardmix.Mixer.from_config(config), {"a": 60})
    assert all(word in repr(mix.plan()) for word in ("fill", "padding", "split"))

    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    other = shardmix.Mixer.from_config(config)
    assert_each_once(other, {"a": 60}, [END + 1])
    shardmix.Loader(other).load_state_dict(shardmix.Loader(mix).state_dict())  # its lengths are the same
    longer = shardmix.Mixer.from_config(
        config, transform=lambda own: own | {"text": own["text"] + " w1"}, on_error="substitute"
    )
    with pytest.raises(shardmix.DataError, match=r"sample 'a_\d+' has \d+ tokens, but \d+ were counted"):
        next(iter(longer))


def test_any_samples_are_packed_by_a_stored_length(tmp_path):
    def fields(key, number):
        return {
            "json": json.dumps({"tokens": 1 + number % 20}).encode(),
            "cls": b"bad" if number == 9 else b"%d" % number,
        }

    subsets, pack = {"a": write_subset(tmp_path, "a", [60, 40], fields)}, {"length": 32, "by": "json.tokens"}
    rows = [
        row
        for batch in shardmix.Mixer(subsets, 4, stop="once", pack=pack, decode="json", collate=list)
        for row in batch
    ]
    assert sorted(sample["__key__"] for row in rows for sample in row) == [f"a_{number:05}" for number in range(100)]
    assert max(sum(sample["json"]["tokens"] for sample in row) for row in rows) == 32 and len(rows) <= 35
    with pytest.warns(shardmix.ShardmixWarning, match="a_00009"):
        batches = list(shardmix.Mixer(subsets, 4, stop="total", pack=pack, decode=True, on_error="substitute"))
    assert max(sum(own["tokens"] for own in row) for batch in batches for row in batch["json"]) == 32
    assert batches[0]["cls"][0].tolist() == [int(key[2:]) for key in batches[0]["__key__"][0]]


def test_lengths_of_samples_that_are_fractions_or_zero(tmp_path):
    path = write_file(tmp_path / "a.jsonl", [{"seconds": seconds} for seconds in [0, *[0.5] * 7]])
    with pytest.warns(shardmix.ShardmixWarning, match="leaves 56% of the rows empty. Store seconds in a smaller unit"):
        mix = shardmix.Mixer({"a": path}, stop="once", pack={"length": 4, "by": "seconds"})
    assert [len(batch["__key__"][0]) for batch in mix] == [4, 4] and mix.plan()["subsets"][0]["length"] == 3.5


def test_functions_with_one_source_have_their_own_counts(tmp_path):
    def cut_at(most):
        return lambda text: list(text.encode())[:most]

    path = write_file(tmp_path / "a.jsonl", [{"text": "x" * 300}])
    for most in (100, 200):
        [batch] = shardmix.Mixer({"a": path}, stop="once", pack={"length": 256, "tokenizer": cut_at(most)})
        assert (batch["sequence_ids"] == 0).sum() == most


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pack": {"length": 8, "field": "text"}}, "If it is text, set pack.tokenizer"),
        ({"pack": {"length": 8, "field": "body"}}, "none of its 1 samples has a usable value for body"),
        (
            packing() | {"fields": {"text": "txt"}},
            r"for text \(txt\)\. The first sample has id, input_ids, text, tokens",
        ),
        ({"pack": {"length": 8, "tokenizer": "/no/tokenizer.json"}}, "cannot load a tokenizer.json"),
        ({"pack": {"length": 8, "tokenizer": str.split}}, "must be a function from a text to a list of token ids"),
        (packing(end_token="</s>"), "has no token '</s>'"),
        (packing(end_token="999"), "no token with the id 999"),
        (packing(too_long="drop") | {"too_long": "split"}, "too_long and pack.too_long differ"),
        ({"batching": "by_length", "buckets": 0}, "^buckets.number: should be greater than or equal to 1, got 0$"),
        (packing() | {"fields": "id"}, "pack takes the field 'text'"),
        ({"pack": {"length": 8, "by": "tokens", "too_long": "split"}}, "A whole sample can only be dropped"),
        ({"pack": 8, "batching": "by_length"}, "pack cannot go with batching: by_length"),
    ],
)
def test_mistakes_show_when_the_mix_is_built(settings, message, tmp_path):
    with pytest.raises(shardmix.ShardmixError, match=message):
        shardmix.Mixer({"a": write_file(tmp_path / "a.jsonl", [document("a", 0)])}, **settings)


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_tokenizing_ahead_changes_no_batch_up_to_the_last(kind, server, tmp_path):
    """A tokenizer of the library runs ahead in threads, and a function does not. The change falls into that lead."""
    own = subset(tmp_path, "a", [150], kind)
    subsets = {
        "a": own | {"shards": own["shards"].replace(str(tmp_path), server.url)},
        "b": subset(tmp_path, "b", [99]),
    }

    def pieces(**pack):
        loader, found = shardmix.Loader(shardmix.Mixer(subsets, 2, stop={"steps": 20}, **packing(**pack))), []
        for step, batch in enumerate(loader):
            found.append(list(pieces_in(batch)))
            if step in (5, 17):
                loader.reweight({"a": step, "b": 10})
        return found

    ahead = pieces()
    assert len(ahead) == 20 and ahead == pieces(tokenizer=by_function, end_token=END)
    assert not [thread for thread in threading.enumerate() if thread.name == "shardmix-tokenize"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_split_document_is_tokenized_once_in_each_pass(shuffle, tmp_path):
    def counting(text):
        calls[text] += 1
        return by_function(text)

    calls, texts = Counter(), [" ".join([f"w{number}"] * (30 + 7 * number)) for number in range(30)]
    path = write_file(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    mix = shardmix.Mixer({"a": path}, 1, stop="once", shuffle=shuffle, **packing(tokenizer=counting))
    calls.clear()
    assert len(list(mix)) > 2 * len(texts) and calls == Counter(texts)


def test_the_commands_speak_of_rows_and_pieces(tmp_path):
    path = write_file(tmp_path / "a.jsonl", [*(document(f"a{number}", number) for number in range(60)), {"id": "none"}])
    config = write_config(
        tmp_path / "mix.json", subsets={"a": {"shards": str(path), "key": "id"}}, batch_size=3, pack=8, stop="once"
    )
    with pytest.warns(shardmix.ShardmixWarning, match="1 of 61 samples have no usable value for input_ids"):
        batch = list(shardmix.Mixer.from_config(config))[1]
    listed = cli_json("plan", config, "--step", 1)["samples"]
    text, run = shardmix_cli("plan", config, "--step", 1).stdout, shardmix_cli("run", config).stdout
    assert [own["row"] for own in listed] == [row for row, keys in enumerate(batch["__key__"]) for _ in keys]
    traced = [(own["key"], ids_of(own["index"])[own["start"] : own["stop"]]) for own in listed]
    assert traced == list(pieces_in(batch))
    assert "rank 0, row 2" in text and "{key}  [{start}:{stop}]".format(**listed[-1]) in text
    assert "rows/s" in run and "samples" not in run
    plan = shardmix_cli("plan", config)
    assert "1 samples have no usable value" in plan.stdout and not plan.stderr


def test_a_random_transform_of_split_documents_repeats_after_a_resume(tmp_path):
    def shuffled(sample):
        words = sample["text"].split()
        return sample | {"text": " ".join(random.sample(words, len(words)))}

    def loader():
        return shardmix.Loader(shardmix.Mixer(subsets, 1, stop={"steps": 30}, transform=shuffled, **packing()))

    subsets = {"a": subset(tmp_path, "a", [10], mean=200)}
    first, second = loader(), loader()
    batches = iter(first)
    for _ in range(10):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert [batch["input_ids"].tolist() for batch in second] == [batch["input_ids"].tolist() for batch in batches]


def test_padding_of_packed_samples_leaves_pictures_alone(tmp_path):
    def fields(key, number):
        return {"json": b'{"tokens": 3}', "png": picture, "npy": npy_of(np.ones(1 + number % 2))}

    def npy_of(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    picture, pack = image_bytes(4, 4), {"length": 6, "by": "json.tokens"}
    mix = shardmix.Mixer({"a": write_subset(tmp_path, "a", [2], fields)}, stop="once", pack=pack, decode=True, pad=True)
    [batch] = mix
    assert batch["png"][0].shape == (2, 3, 4, 4) and "png_lengths" not in batch
    assert batch["npy_lengths"][0].tolist() == [1, 2]


def test_workers_bundle_rows_by_the_bytes_of_all_their_documents(tmp_path):
    path = write_file(tmp_path / "a.jsonl", [{"tokens": 1, "text": "x" * 2**16}] * 64)
    mix = shardmix.Mixer({"a": path}, pack={"length": 30, "by": "tokens"})
    assert workers._batches_per_bundle(mix.core.mixture) == 2


def test_a_text_falls_back_from_a_join_to_the_samples_own(server, tmp_path):
    def cleaned(key, number):
        return {
            "id": key if number % 5 else "other" + key,
            "clean": document(key, number)["text"] if number % 3 else None,
        }

    def own(key, number):
        return {"txt": b"w1" if number % 5 and number % 3 else document(key, number)["text"].encode()}

    shards = write_subset(tmp_path / "tars", "a", [40, 20], own)
    join = {"shards": write_rows(tmp_path / "meta", "a", [40, 20], "parquet", cleaned), "key": "id", "missing": "keep"}
    subsets = {"a": {"shards": shards, "join": {"meta": join}, "fields": {"text": "meta.clean;txt"}}}
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    settings = {"stop": "once", **packing(tokenizer=str(tmp_path / "tokenizer.json"))}
    assert_each_once(shardmix.Mixer(subsets, 4, **settings), {"a": 60})

    index(write_config(tmp_path / "mix.json", subsets=subsets, **settings))
    remote = json.loads(json.dumps(subsets).replace(str(tmp_path), server.url))
    mix = shardmix.Mixer(remote, 4, **settings)
    assert server.bytes_sent(".tar") == 0
    assert_each_once(mix, {"a": 60})

    subsets["a"]["fields"] = {"text": "meta.clean;txt;meta.raw"}
    with pytest.raises(shardmix.ConfigError, match="list its choices from the same shards next to each other"):
        shardmix.Mixer(subsets, 4, **settings)


def test_half_a_character_is_named_by_a_build_and_by_check(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "w1 w2"}\n{"text": "w3 \\ud83d"}\n')
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    settings = {"subsets": {"a": str(tmp_path / "a.jsonl")}, **packing(tokenizer=str(tmp_path / "tokenizer.json"))}
    problem = r"'a.jsonl:1'.*text: it is not Unicode, since U\+D83D is half of a character.*set on_error: substitute"
    with pytest.raises(shardmix.DataError, match=problem):
        shardmix.Mixer(**settings)
    assert re.search(
        problem, shardmix_cli("check", write_config(tmp_path / "mix.json", **settings), "--decode", status=1).stdout
    )
    with pytest.warns(shardmix.ShardmixWarning, match="1 of 2 samples have no usable value"):
        [batch] = shardmix.Mixer(**settings, stop="once", on_error="substitute")
    assert list(pieces_in(batch)) == [("a.jsonl:0", [1, 2, END])]


@pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
def test_only_the_choice_that_is_read_decides_the_length_or_is_damage(tmp_path):
    half = "w1 \ud83d"

    def config(own, joined, **settings):
        for name, rows in {"own": own, "meta": joined}.items():
            (tmp_path / f"{name}.jsonl").write_text(
                "".join(json.dumps({"id": f"k{n}"} | row) + "\n" for n, row in enumerate(rows))
            )
        join = {"meta": {"shards": "meta.jsonl", "key": "id"}}
        subset = {"shards": "own.jsonl", "key": "id", "join": join, "fields": {"text": "meta.info.text;meta.clean;txt"}}
        return write_config(tmp_path / "mix.json", subsets={"a": subset}, stop="once", **settings)

    def pieces(path):
        return dict(piece for batch in shardmix.Mixer.from_config(path) for piece in pieces_in(batch))

    tokenizer().save(str(tmp_path / "tokenizer.json"))
    pack = packing(tokenizer=str(tmp_path / "tokenizer.json"))
    path = config([{"txt": half}, {"txt": "w2"}], [{"clean": "w1"}, {"clean": None, "info": {"text": "w3 w3"}}], **pack)
    assert pieces(path) == {"k0": [1, END], "k1": [2, END]}
    assert "fallback for text is corrupt (1)" in shardmix_cli("check", path, "--decode").stdout

    for own, joined, place in [("w5", half, "meta.jsonl.*clean"), (half, None, "own.jsonl.*txt")]:
        rows = [{"txt": "w2 w2"}, {"txt": own}], [{"clean": "w4"}, {"clean": joined}]
        with pytest.raises(shardmix.DataError, match=f"{place}: it is not Unicode") as error:
            pieces(config(*rows, **pack))
        assert "'k1'" in str(error.value)
        assert pieces(config(*rows, on_error="substitute", **pack)) == {"k0": [4, END]}

    by_length = {"batching": "by_length", "length": "text", "batch_budget": 99, "buckets": 1, "no_length": "drop"}
    path = config([{"txt": 7}] * 5, [{"clean": own} for own in (3, -1, float("nan"), "many", None)], **by_length)
    [batch] = shardmix.Mixer.from_config(path)
    assert dict(zip(batch["__key__"], batch["text"].tolist())) == {"k0": 3, "k4": 7}
