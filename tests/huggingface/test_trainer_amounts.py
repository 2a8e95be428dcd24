"""The Trainer and its learning rate end where a stop in tokens does."""

# ruff: noqa: E402

import pytest

transformers = pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it

import shardmix
from tests.support.language_models import language_model, mix_of, trainer_of, write_documents

ARGUMENTS = {"max_steps": -1, "logging_steps": 1, "save_strategy": "steps", "save_steps": 2}
ARGUMENTS |= {"gradient_accumulation_steps": 2, "learning_rate": 0.01, "lr_scheduler_type": "linear"}


@pytest.fixture
def train(tmp_path):
    shards = write_documents(tmp_path)

    def run(checkpoint=None, arguments=(), **settings):
        mix = mix_of(shards, 1, **{"pack": 20, "stop": {"tokens": 220}} | settings)
        trainer = trainer_of(language_model(), tmp_path, ARGUMENTS | dict(arguments), train_dataset=mix)
        trainer.train(checkpoint and str(tmp_path / "run" / f"checkpoint-{checkpoint}"))
        logs = [entry for entry in trainer.state.log_history if "loss" in entry]
        assert trainer.state.global_step == trainer.state.max_steps and not any(trainer.lr_scheduler.get_last_lr())
        return [entry["tokens/a"] for entry in logs]

    return run


def test_the_run_has_its_tokens_through_resumes_with_other_updates(train):
    assert train() == [40, 80, 120, 160, 200, 220]
    assert train(2, {"gradient_accumulation_steps": 1}) == [40, 80, *range(100, 221, 20)]
    assert train(2, {"gradient_accumulation_steps": 5}) == [40, 80, 180, 220]
    with pytest.raises(shardmix.ConfigError, match=r"max_steps is 7, but .* ends the run after 6 updates"):
        train(None, {"max_steps": 7})


def test_a_checkpoint_goes_on_with_longer_rows_by_after(train, tmp_path):
    train()
    earlier = shardmix.Loader(mix_of(write_documents(tmp_path), 1, pack=20, stop={"tokens": 220}))
    earlier.skip(8)
    earlier.save_used(tmp_path / "short.used")
    longer = {"pack": 30, "stop": {"tokens": 300}, "after": tmp_path / "short.used"}
    assert train(4, {"ignore_data_skip": True}, **longer) == [40, 80, 120, 160, 220, 280, 310]
    assert train(6, **longer) == [40, 80, 120, 160, 220, 280, 310]
