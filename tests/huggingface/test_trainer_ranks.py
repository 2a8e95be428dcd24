"""A language model in the Trainer on two ranks: replicated, sharded and tensor-parallel."""

from tests.support.data import ROOT
from tests.support.torchrun import run_job


def test_losses_and_updates_are_those_of_one_process(tmp_path):
    from tests.support.language_models import language_model, write_documents  # the lowest versions cannot import it

    language_model().save_pretrained(tmp_path / "model")
    shards = write_documents(tmp_path, labels=list)
    run_job(ROOT / "tests/huggingface/language_job.py", tmp_path, shards, env={"HF_HUB_OFFLINE": "1"})
