"""transformers' Trainer on two ranks. 42 samples in batches of 4 leave a short batch, and one that is only padding."""

import json

import pytest

from tests.support.data import ROOT, write_subset


def test_training_resuming_and_evaluating(run_ranks, tmp_path):
    shards = write_subset(
        tmp_path, "a", [20, 22], lambda _, number: {"id": b"%d" % number, "cls": b"%d" % (number % 3)}
    )
    run_ranks(2, ROOT / "tests/examples/trainer_job.py", tmp_path, shards, env={"HF_HUB_OFFLINE": "1"})
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))

    once = "at an epoch's end"
    assert sorted(first[once]["seen"][:22] + second[once]["seen"][:20]) == list(range(42))
    for name in ("plain", "accumulated", once, "endless"):
        for own in (first[name], second[name]):
            assert 0 < len(own["seen after"]) < len(own["seen"]), name
            assert own["seen after"] == own["seen"][-len(own["seen after"]) :], name
            assert own["weights after"] == own["weights"], name

    assert first["metrics"]["eval_rows"] == 42
    assert first["metrics"]["eval_loss"] == second["metrics"]["eval_loss"] == pytest.approx(first["loss"], rel=1e-6)
    assert first["predictions agree"]
    assert "shardmix.huggingface.Trainer" in first["stock"]
    assert "leave it out of prepare()" in first["prepared"]
