"""What the Trainer reports of each subset, in one process. language_job.py has the losses on two ranks."""

# ruff: noqa: E402

import pytest

transformers = pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it

import shardmix
from tests.support.language_models import DOCUMENTS, language_model, mean_loss_alone, trainer_of
from tests.support.rows import write_file


@pytest.fixture
def subsets(tmp_path):
    parts = {"a": DOCUMENTS[:14], "b": DOCUMENTS[14:]}
    rows = {
        name: [{"input_ids": ids, "labels": ids, "n": len(ids) % 3} for ids in part] for name, part in parts.items()
    }
    return {name: write_file(tmp_path / f"{name}.parquet", rows[name]) for name in parts}


def losses_in(metrics):
    return {name: value for name, value in metrics.items() if name.endswith("loss")}


def expected_losses(model, **documents):
    losses = {f"eval_{name}_loss": part for name, part in documents.items()}
    losses["eval_loss"] = [ids for part in documents.values() for ids in part]
    return pytest.approx({name: mean_loss_alone(model, part).item() for name, part in losses.items()}, rel=1e-5)


@pytest.mark.parametrize("settings", [{"pad": True}, {"pack": 24}, {"pad": True, "batching": "per_subset"}])
def test_each_subset_has_its_loss_after_one_pass(subsets, tmp_path, settings):
    model = language_model()
    trainer = trainer_of(model, tmp_path)
    metrics = trainer.evaluate(shardmix.Mixer(subsets, 4, stop="once", **settings))
    assert losses_in(metrics) == expected_losses(model, a=DOCUMENTS[:14], b=DOCUMENTS[14:])
    assert losses_in(trainer.state.log_history[-1]) == losses_in(metrics)


def test_compute_metrics_still_gets_the_mixs_order_once(subsets, tmp_path):
    model, calls = language_model(), []
    mix = shardmix.Mixer(subsets, 4, stop="once", pad=True)
    trainer = trainer_of(model, tmp_path, compute_metrics=lambda result: calls.append(result.label_ids) or {})
    assert losses_in(trainer.evaluate(mix)) == expected_losses(model, a=DOCUMENTS[:14], b=DOCUMENTS[14:])
    [labels] = calls
    assert [row[row >= 0].tolist() for row in labels] == [sample["labels"] for sample in mix.samples()]
    assert list(losses_in(trainer.predict(mix).metrics)) == ["test_loss"]
