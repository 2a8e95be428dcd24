import numpy as np
import pytest
import torch

import shardmix
from shardmix import BatchAggregator, BatchAggregatorDict

pytestmark = pytest.mark.quick

ALL = BatchAggregatorDict.ALL
BATCHES = [np.random.default_rng(seed).normal(size=(rows, 3)) for seed, rows in enumerate([4, 0, 1, 7])]


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("axis", [None, 0, (0, 1)])
def test_results_equal_numpys_over_the_joined_data(convert, axis):
    weights, joined = [1, 5, 0.5, 3], np.concatenate(BATCHES)
    average, total, concat = BatchAggregator("average", axis), BatchAggregator("SUM", axis), BatchAggregator("concat")
    assert average.get() is total.get() is concat.get() is None
    for batch, weight in zip(BATCHES, weights):
        average.add(convert(batch), weight), total.add(convert(batch)), concat.add(convert(batch))
    each = np.broadcast_to(np.repeat(weights, list(map(len, BATCHES)))[:, None], joined.shape)
    np.testing.assert_allclose(average.get(), np.average(joined, axis, each))
    np.testing.assert_allclose(total.get(), joined.sum(axis))
    np.testing.assert_array_equal(concat.get(), joined)
    assert torch.is_tensor(concat.get()) == (convert is torch.tensor)


@pytest.mark.parametrize(
    ("mode", "expected"), [("concat", [200, 200, 1, 0.5, 2, 3]), ("sum", 406.5), ("average", 67.75)]
)
def test_mixed_dtypes_numbers_and_empty_batches(mode, expected):
    aggregator = BatchAggregator(mode)
    for value in (
        [],
        np.full(2, 200, np.uint8),
        True,
        torch.tensor([0.5], dtype=torch.half),
        torch.empty(0, 3),
        2,
        [3],
    ):
        aggregator.add(value)
    assert aggregator.get().tolist() == expected


@pytest.mark.parametrize("mode", ["concat", "sum", "average"])
def test_no_graph_is_kept_and_inputs_are_neither_changed_nor_shared(mode):
    aggregator, source = BatchAggregator(mode, 0), torch.ones(1, 2, requires_grad=True)
    value = source * 2
    aggregator.add(value), aggregator.add(value)
    assert value.tolist() == [[2, 2]]
    before = aggregator.get().tolist()
    value.detach().zero_(), aggregator.get().zero_()
    assert not aggregator.get().requires_grad
    assert aggregator.get().tolist() == before


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: BatchAggregator("mean"),
        lambda: BatchAggregator("concat", (0, 1)),
        lambda: BatchAggregator("sum").add(1, weight=2),
        lambda: BatchAggregator("average").add(["text"]),
        lambda: BatchAggregator("average", 2).add(torch.ones(3)),
        lambda: [a.add(np.ones(shape)) for a in [BatchAggregator("concat")] for shape in [(1, 2), (1, 3)]],
        lambda: [a.add(np.ones(shape)) for a in [BatchAggregator("sum", 0)] for shape in [(1, 2), (1, 1)]],
        lambda: BatchAggregatorDict(ALL, ALL),
        lambda: BatchAggregatorDict(stage="vaal"),
        lambda: BatchAggregatorDict().add({"loss": 0.5}, {"__subset__": ["a", "b"]}),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(shardmix.ConfigError):
        misuse()


def modes(results, *names):
    return [results[name].mode.name if results.get(name) else None for name in names]


def test_which_aggregator_a_name_gets():
    own = {"c": BatchAggregator("sum")}
    results = BatchAggregatorDict(["a", "b", "c", "d"], ["b", "c"], own, exclude=["d"])
    assert modes(results, *"abcde") == ["AVERAGE", "CONCAT", "SUM", None, None]
    assert modes(BatchAggregatorDict(outputs=["b"], exclude="d"), *"abd") == ["AVERAGE", "CONCAT", None]
    assert modes(BatchAggregatorDict(outputs=ALL), "a") == ["CONCAT"]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("train", ["loss", "valid_x", "predict_y"]),
        ("validate", ["val_loss", "valid_x", "val_predict_y"]),
        ("test", ["test_loss", "test_valid_x", "test_predict_y"]),
        ("predict", ["pred_loss", "pred_valid_x", "predict_y"]),
    ],
)
def test_a_stage_prefixes_configured_names_but_not_look_ups(stage, expected):
    results = BatchAggregatorDict(["loss", "valid_x", "predict_y"], stage=stage)
    assert list(results) == expected
    assert (results.get("loss") is None) == (stage != "train")
    assert BatchAggregatorDict(exclude=["loss"], stage=stage).get(expected[0]) is None


def test_rows_are_grouped_by_subset_and_padding_is_left_out():
    results = BatchAggregatorDict(["loss"], ["key"])
    batch = {"__subset__": ["a", "b", "a", "c"], "__pad__": torch.tensor([False, False, False, True])}
    results.add({"loss": torch.tensor([1.0, 10, 3, 999]), "key": [b"k\0", b"l", b"m", b"n"], "other": 1}, batch)
    results.add({"loss": 5.0, "__subset__": ["b", "b", "b"]})
    results.add({"loss": 999, "__subset__": ["a"], "__pad__": [True]})
    assert results["loss"].get() == 29 / 6
    assert {name: float(own["loss"]) for name, own in results.by_subset().items()} == {"a": 2, "b": 6.25}
    assert results.by_subset()["a"]["key"].tolist() == [b"k\0", b"m"]
    results.reset()
    assert (results.results(), results.by_subset()) == ({"loss": None, "key": None}, {})


def test_keys_ragged_outputs_and_integers_beside_narrow_floats():
    results = BatchAggregatorDict(outputs=["__key__", "tokens", "x"])
    batch = {"__key__": ["k", "l"], "__subset__": np.array(["a", "b"])}
    results.add({**batch, "tokens": [torch.ones(1), torch.ones(2)], "x": np.array([907, 1001])})
    results.add({"x": torch.ones(1, dtype=torch.bfloat16)})
    assert results["x"].get().tolist() == [907, 1001, 1]
    assert (results.by_subset()["b"]["__key__"].tolist(), len(results.by_subset()["b"]["tokens"][0])) == (["l"], 2)


def test_merging_ranks_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(shardmix.ConfigError, match="process group"):
        BatchAggregatorDict().across_ranks()
