"""Run by test_trainer.py on two ranks. Each writes what it saw into a JSON file."""

import json
import sys
from pathlib import Path

import accelerate
import torch
import transformers

import shardmix
from shardmix.huggingface import Trainer

folder, shards = Path(sys.argv[1]), sys.argv[2]
seen, results = [], {}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Embedding(64, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 3))

    def forward(self, ids, labels):
        seen.extend(ids.tolist())
        logits = self.net(ids)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def mix(**settings):
    return shardmix.Mixer({"a": shards}, 4, fields={"ids": "id", "label": "cls"}, decode=True, **settings)


def trainer(name, data, kind=Trainer, **options):
    seen.clear()
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 1, "learning_rate": 0.01}
    args = transformers.TrainingArguments(folder / name, **usual | options)
    return kind(Model(), args, train_dataset=data, compute_metrics=lambda got: {"rows": len(got.label_ids)})


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def error_of(action):
    try:
        action()
    except shardmix.ConfigError as error:
        return str(error)


for name, stop, options, saved in (
    ("plain", "total", {"num_train_epochs": 2}, 8),
    ("accumulated", "total", {"num_train_epochs": 2, "gradient_accumulation_steps": 4, "dataloader_num_workers": 1}, 1),
    ("at an epoch's end", "once", {"num_train_epochs": 2, "gradient_accumulation_steps": 4}, 2),
    ("endless", "never", {"max_steps": 5, "gradient_accumulation_steps": 2}, 3),
):
    whole = trainer(name, mix(stop=stop), **options)
    whole.train()
    results[name] = {"seen": seen.copy(), "weights": weights(whole.model)}
    resumed = trainer(f"{name} again", mix(stop=stop), **options)
    resumed.train(resume_from_checkpoint=str(folder / name / f"checkpoint-{saved}"))
    results[name] |= {"seen after": seen.copy(), "weights after": weights(resumed.model)}

held_out = mix(stop="once", shuffle=False)
results["metrics"], predicted = whole.evaluate(held_out), whole.predict(held_out)
ids = torch.arange(len(predicted.label_ids))
with torch.no_grad():
    expected = whole.model.eval()(ids, ids % 3)
results["loss"] = expected["loss"].item()
results["predictions agree"] = torch.allclose(torch.from_numpy(predicted.predictions), expected["logits"], atol=1e-6)

# Without dispatching, every rank iterates, and so every rank gets the error.
apart = {"dispatch_batches": False}
results["stock"] = error_of(
    trainer("stock", mix().samples(), transformers.Trainer, max_steps=2, accelerator_config=apart).train
)
prepared = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(mix(), batch_size=None))
rank = torch.distributed.get_rank()
results["prepared"] = error_of(lambda: next(iter(prepared))) if rank == 0 else None
(folder / f"{rank}.json").write_text(json.dumps(results))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
