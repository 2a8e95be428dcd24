"""Expected values that were worked out apart from this code, in mixing.json."""

import json
from pathlib import Path

import numpy as np
import pytest

from shardmix.config.rules import Coverage
from shardmix.config.values import weight
from shardmix.errors import ConfigError
from shardmix.plan.diagnostics import diagnose
from shardmix.plan.stop import covered
from shardmix.plan.weights import missing_weights, probabilities
from tests.support.plans import Planned

REFERENCE = json.loads((Path(__file__).parent / "mixing.json").read_text())
[MILLION] = REFERENCE["million_sample_case"]


def shares(names, weights):
    return probabilities({name: weight(weights[name]) if name in weights else None for name in names})


@pytest.mark.parametrize("case", REFERENCE["weights"])
def test_weights(case):
    found = {name: p for name, p in shares(case["subsets"], case["weights"]).items() if p}
    assert found == pytest.approx(case["probabilities"])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": "60%", "b": "50%"}, "above 100%"),
        ({"a": "100%", "b": 1}, "nothing for b"),
        ({"a": "60%", "b": "30%"}, "no subset takes the rest"),
        ({"a": "60%", "b": 0}, "no subset takes the rest"),
        ({"a": 0, "b": "0%"}, "all weights are zero"),
    ],
)
def test_impossible_weights_are_refused(weights, message):
    with pytest.raises(ConfigError, match=message):
        shares("ab", weights)


def test_temperature_fills_in_missing_weights():
    defaults = missing_weights({"a": 100, "b": 400, "c": 9}, 2)
    assert probabilities({"a": None, "b": None, "c": 10.0}, defaults) == {"a": 0.25, "b": 0.5, "c": 0.25}


@pytest.mark.parametrize("case", REFERENCE["coverage_rule"])
def test_coverage_rule(case):
    rule = Coverage(**{key: case[key] for key in ("points", "required_ratio", "min_induced_ratio")})
    sizes, p = np.array(case["sizes"]), np.divide(case["weights"], sum(case["weights"]))
    assert not covered(rule, np.array(case["taken_goes_on"]), sizes, p)
    assert covered(rule, np.array(case["taken_stops"]), sizes, p)


@pytest.mark.parametrize("case", REFERENCE["down_diagnostics"])
def test_down_diagnostics(case):
    names, sizes = zip(*case["sizes"].items())
    p = np.array(list(shares(names, case["weights"]).values()))
    found = diagnose(names, np.array(sizes), p, case["batch_size"])
    assert found.expected_epoch_size == pytest.approx(case["expected_epoch_size"])
    assert found.most_constraining == case["most_constraining"]
    assert list(found.factors_at_batch.values()) == pytest.approx(case["factors_at_batch"], abs=1e-8)
    assert list(found.factors_at_expected.values()) == pytest.approx(case["factors_at_floor_of_expected"], abs=1e-8)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([1000, 1000, 1000, 1000], []),
        ([1, 3, 3, 3], ["under one batch", "first batch", "part of their data"]),
        ([4, 4, 4, 4], ["first batch"]),
        ([100, 900, 900, 900], ["part of their data"]),
        ([100, 150, 150, 150, 150, 150], ["part of their data"]),
    ],
)
def test_down_warnings(sizes, expected):
    warnings = diagnose("abcdef"[: len(sizes)], np.array(sizes), np.full(len(sizes), 1 / len(sizes)), 10).warnings
    assert len(warnings) == len(expected)
    assert all(part in warning and "'a'" in warning for part, warning in zip(expected, warnings))


def million(**rules):
    p = shares(MILLION["sizes"], MILLION["weights"])
    assert list(p.values()) == pytest.approx(MILLION["probabilities"])
    kept = [name for name in p if p[name]]
    shards = [np.diff(np.linspace(0, MILLION["sizes"][name], 21).astype(int)) for name in kept]
    return Planned(shards, [p[name] for name in kept], lanes=4, **rules)


def share_seen_in_five_epochs(planned):
    seen = [batches.subset * 10**6 + batches.sample for batches in map(planned.arrays, range(5))]
    return len(np.unique(np.concatenate(seen))) / sum(MILLION["sizes"].values())


def test_million_samples_down():
    case = MILLION["down"]
    planned = million(batch_size=case["batch_size"], stop="down")
    epoch = planned.arrays()
    assert abs(len(epoch.sample) - case["epoch_samples_about"]) < 4 * case["epoch_samples_sd_about"]
    assert sorted(epoch.sample[epoch.subset == 0]) == list(range(MILLION["sizes"][case["exhausted"]]))
    low, high = case["share_of_all_samples_seen_in_5_epochs"]
    assert low < share_seen_in_five_epochs(planned) < high


def test_million_samples_down_varies_as_independent_draws_would():
    lengths = [10 * million(batch_size=10, stop="down", seed=seed).epochs.first(1).end for seed in range(16)]
    assert 0.5 < np.std(lengths) / MILLION["down"]["epoch_samples_sd_about"] < 1.5


def test_million_samples_up_down():
    case = MILLION["up_down"]
    planned = million(batch_size=case["batch_size"], stop={"up_down": {"min_induced_ratio": case["min_induced_ratio"]}})
    assert len(planned.arrays().sample) == case["epoch_samples"]
    low, high = case["share_of_all_samples_seen_in_5_epochs"]
    assert low < share_seen_in_five_epochs(planned) < high
