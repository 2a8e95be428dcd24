"""Labels and masks that are stored beside ids, under `pack` and under `pad`."""

import io
import json

import numpy as np
import pytest
import torch

import shardmix
from tests.support.data import warnings_of, write_subset
from tests.support.rows import write_file, write_rows
from tests.support.tokens import END, tokenizer

PROMPT, ANSWER, PADDING = 1, 2, 9


def chat(key, number):
    """A prompt and an answer, padded on the left or on the right. Some are longer than a row of 16."""
    ids, labels = [PROMPT] * 5 + [ANSWER] * (1 + number % 20), [-100] * 5 + [ANSWER] * (1 + number % 20)
    left, right = (3, 0) if number % 2 else (0, 4)
    return {
        "id": key,
        "input_ids": [PADDING] * left + ids + [PADDING] * right,
        "labels": [PADDING] * left + labels + [PADDING] * right,
        "attention_mask": [0] * left + [1] * len(ids) + [0] * right,
    }


def npy(values, dtype=np.int64):
    np.save(file := io.BytesIO(), np.array(values, dtype))
    return file.getvalue()


def chat_files(key, number):
    row = chat(key, number)
    files = {"input_ids.npy": npy(row["input_ids"], np.uint16), "labels.json": json.dumps(row["labels"]).encode()}
    return files | {"attention_mask.npy": npy(row["attention_mask"], bool)}


def assert_only_answers_are_trained_on(mix, tokens):
    delivered = 0
    for batch in mix:
        ids, used = batch["input_ids"], batch["sequence_ids"] >= 0
        is_target = used & (batch["position_ids"] > 0) & (ids != PROMPT)
        assert torch.equal(batch["labels"], torch.where(is_target, ids, -100)) and PADDING not in ids
        delivered += int(used.sum())
    assert tokens in (None, delivered)


def one_row(folder, row, fields=None, **pack):
    """The ids and the labels of a single document."""
    path = write_file(folder / "a.jsonl", [row])
    [batch] = shardmix.Mixer({"a": path}, stop="once", fields=fields, pack={"length": 16, **pack})
    used = batch["sequence_ids"] >= 0
    return batch["input_ids"][used].tolist(), batch["labels"][used].tolist()


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "tar", "join"])
def test_labels_come_along_and_padding_is_left_out(kind, server, tmp_path):
    pack = {"length": 16, "end_token": 7}
    if kind == "tar":
        subset, pack["field"] = {"shards": write_subset(tmp_path, "a", [25, 15], chat_files)}, "input_ids.npy"
    elif kind == "join":
        join = {"shards": write_rows(tmp_path, "a", [25, 15], "parquet", chat), "key": "id"}
        subset = {"shards": write_subset(tmp_path, "a", [25, 15]), "join": {"m": join}}
        subset["fields"] = {"input_ids": "m.input_ids"}
    else:
        subset = {"shards": write_rows(tmp_path, "a", [25, 15], kind, chat).replace(str(tmp_path), server.url)}
    lengths = [7 + number % 20 for number in range(40)]
    for settings, tokens in [
        ({}, sum(lengths)),
        ({"transform": dict}, sum(lengths)),
        ({"too_long": "truncate"}, sum(min(length, 16) for length in lengths)),
    ]:
        mix = shardmix.Mixer({"a": subset}, 4, stop="once", pack=pack, **settings)
        assert_only_answers_are_trained_on(mix, tokens)
        assert mix.plan()["subsets"][0]["length"] == tokens


def test_labels_that_are_shifted_already_are_refused(tmp_path):
    shifted = {"input_ids": [3, 4, 5, 6], "labels": [-100, 5, 6, 7]}
    with pytest.raises(shardmix.DataError, match=r"is the next id.*ignore: \[labels\]"):
        one_row(tmp_path, shifted)
    assert one_row(tmp_path, shifted, ignore=["labels"])[1] == [-100, 4, 5, 6]
    assert one_row(tmp_path, {"input_ids": [3, 4, 4, 4], "labels": [-100, 4, 4, 4]})[1] == [-100, 4, 4, 4]


def test_a_class_name_that_has_minus_100_in_it_is_no_list_of_labels(tmp_path):
    assert one_row(tmp_path, {"input_ids": [3, 4], "labels": "51-100 employees"})[1] == [-100, 4]
    with pytest.raises(shardmix.DataError, match="not a list of integers"):
        one_row(tmp_path, {"input_ids": [3, 4], "labels": "[-100, 4]"})


def test_a_substitute_brings_its_own_labels(tmp_path):
    def refuse_some(sample):
        assert "completion_mask" not in sample
        if sample["__key__"].endswith("3"):
            raise shardmix.BadSample("no")
        return sample

    subset = {"shards": write_rows(tmp_path, "a", [40], "parquet", chat), "fields": {"tokens": "input_ids"}}
    settings = {"pack": {"length": 32, "field": "tokens"}, "transform": refuse_some, "on_error": "substitute"}
    with pytest.warns(shardmix.ShardmixWarning):
        assert_only_answers_are_trained_on(shardmix.Mixer({"a": subset}, 4, stop="total", **settings), None)


@pytest.mark.parametrize(
    ("stored", "labels"),
    [
        ({"assistant_masks": [0, 0, 1, 0]}, [-100, -100, 5, -100, -100]),
        ({"completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]}, [-100, 4, -100, 6, 7]),
        ({"loss_mask": [1.0, 1.0, 0.0, 1.0], "labels": [3, -100, 5, 6]}, [-100, -100, -100, 6, 7]),
        ({"labels": 2, "position_ids": [0, 1, 2, 3], "seq_lengths": [4]}, [-100, 4, 5, 6, 7]),
        ({"labels": ["news", "sport"], "attention_mask": None}, [-100, 4, 5, 6, 7]),
    ],
)
def test_masks_hide_tokens_from_the_loss_and_a_class_hides_none(stored, labels, tmp_path):
    assert one_row(tmp_path, {"input_ids": [3, 4, 5, 6], **stored}, end_token=7) == ([3, 4, 5, 6, 7], labels)


def test_which_stored_fields_belong_to_the_ids(tmp_path):
    row = {"input_ids": [3, 4, 7], "labels": [3, -100, 7], "best_input_ids": [5, 6], "best_labels": [5, -100]}
    assert one_row(tmp_path, row, end_token=7) == ([3, 4, 7], [-100, -100, 7])
    assert one_row(tmp_path, row, field="best_input_ids") == ([5, 6], [-100, -100])
    assert one_row(tmp_path, row, ignore="labels") == one_row(tmp_path, row, ["input_ids"]) == ([3, 4, 7], [-100, 4, 7])


@pytest.mark.parametrize(
    ("odd", "problem"),
    [
        ({"labels": [1, 2]}, r"labels beside it has 2 entries for 3 ids.*pack: \{ignore: \[labels\]\}"),
        ({"attention_mask": [1, 2, 2]}, "attention_mask beside it has values other than 0 and 1"),
        ({"seq_lengths": [1, 2]}, "seq_lengths beside it show that it is packed already"),
        ({"input_ids": [1] * 4, "position_ids": [0, 1, 0, 1]}, "position_ids beside it show that it is packed already"),
        ({"labels": "[-100, 2, 3]"}, "labels beside it is not a list of integers"),
    ],
)
def test_one_odd_document_in_a_later_shard_is_refused_when_the_mix_is_built(odd, problem, tmp_path):
    shards = write_rows(
        tmp_path, "a", [30, 30], "jsonl", lambda _, n: {"input_ids": [1, 2, 3]} | (odd if n == 57 else {})
    )
    with pytest.raises(shardmix.DataError, match=f"a-001.jsonl:27.*{problem}"):
        shardmix.Mixer({"a": shards}, pack=16)


def test_labels_beside_a_text_count_only_if_they_fit_its_ids(tmp_path):
    def labels_with(**stored):
        return one_row(tmp_path, {"text": "w3 w4 w5", **stored}, tokenizer=tokenizer())[1]

    assert labels_with(labels=[-100, -100, 5]) == [-100, -100, 5, END]
    assert labels_with(labels=[0, 27], attention_mask=[1, 0]) == [-100, 4, 5, END]
    for stored in ({"labels": [-100, -100, 6]}, {"labels": [-100, 4]}, {"completion_mask": [0, 0, 1]}):
        with pytest.raises(shardmix.ConfigError, match=r"set pack\.field: input_ids"):
            labels_with(**stored)


def test_a_few_documents_may_be_null_or_empty_but_not_a_shard(tmp_path):
    def build(name, row, **settings):
        return shardmix.Mixer({"a": write_rows(tmp_path, name, [40, 40], "jsonl", row)}, pack=8, **settings)

    def renamed(_, number):
        return {"input_ids" if number < 60 else "tokens": [1]}

    assert not warnings_of(lambda: build("empty", lambda _, number: {"input_ids": [1] * (number % 2)}))
    assert len(warnings_of(lambda: build("null", lambda _, number: {"input_ids": [1] if number % 9 else None}))) == 1
    with pytest.raises(shardmix.DataError, match=r"b-001.jsonl:20.*20 of 80 samples.*input_ids;OTHER.*no_length: drop"):
        build("b", renamed)
    assert build("b", renamed, fields={"input_ids": "input_ids;tokens"}).plan()["subsets"][0]["documents"] == 80


@pytest.mark.parametrize("entry", [{"role": "user"}, "word", [{"role": "user"}]])
@pytest.mark.parametrize(
    "settings",
    [{"pack": {"length": 8, "by": "turns"}}, {"batching": "by_length", "length": "turns", "batch_budget": 8}],
)
def test_a_list_of_messages_or_texts_is_no_length(entry, settings, tmp_path):
    path = write_file(tmp_path / "a.parquet", [{"turns": []}, {"turns": [entry] * 2}])
    with pytest.raises(shardmix.ConfigError, match=r"turns is a list of .* token count.*raw_lengths: true"):
        shardmix.Mixer({"a": path}, **settings)
    assert shardmix.Mixer({"a": path}, raw_lengths=True, **settings).plan()["subsets"][0]["documents"] == 2


@pytest.mark.parametrize("settings", [{}, {"batching": "by_length", "length": "n", "batch_budget": 8, "buckets": 1}])
def test_lists_of_ids_labels_and_masks_are_padded_alike(settings, tmp_path):
    rows = [{"n": n, "input_ids": [5] * n, "labels": [5] * n, "loss_mask": [1] * n, "box": [1, 2]} for n in (1, 2)]
    mix = {"subsets": {"a": write_file(tmp_path / "a.parquet", rows)}, "batch_size": 2, "shuffle": False, **settings}
    [batch] = shardmix.Mixer(**mix, stop="once", pad=True)
    first = [batch[name][0].tolist() for name in ("input_ids", "labels", "loss_mask")]
    assert first == [[5, 0], [5, -100], [1, 0]] and batch["box"] == [[1, 2], [1, 2]]
    [batch] = shardmix.Mixer(**mix, stop="once", pad={"input_ids": 3, "labels": -1})
    assert [batch[name][0].tolist() for name in ("input_ids", "labels")] == [[5, 3], [5, -1]]


def test_unsigned_labels_are_widened_for_their_fill(tmp_path):
    shards = write_subset(tmp_path, "a", [2], lambda _, number: {"labels.npy": npy([5] * (1 + number), np.uint16)})
    [batch] = shardmix.Mixer({"a": shards}, 2, stop="once", shuffle=False, decode=True, pad=True)
    assert batch["labels.npy"].tolist() == [[5, -100], [5, 5]]
