"""A torchrun job with a collective and a checkpoint at every step: killed_job.py CONFIG FOLDER EPOCHS WORKERS [STEP]

All ranks are killed in STEP, after they took its batch and before it is saved.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import shardmix
from tests.support.data import keys_of


def main(config, folder, epochs, workers, fatal_step=None):
    def sign_in(worker=None):
        Path(folder, f"{os.getpid()}.pid").touch()

    sign_in()
    dist.init_process_group("gloo")
    mix = shardmix.Mixer.from_config(config)
    loader = shardmix.Loader(mix, num_workers=workers, worker_init_fn=sign_in, multiprocessing_context="fork")
    checkpoint, partial = Path(folder, "checkpoint.json"), Path(folder, "partial.json")
    if checkpoint.exists():
        loader.load_state_dict(json.loads(checkpoint.read_text()))

    step = 0
    for _ in range(loader.epoch, epochs):
        for batch in loader:
            gathered = [None] * dist.get_world_size()
            dist.all_gather_object(gathered, (keys_of([batch])[0], loader.state_dict()))
            batches, states = zip(*gathered)
            assert all(state == states[0] for state in states)
            if step == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            if dist.get_rank() == 0:
                with Path(folder, "batches.jsonl").open("a") as file:
                    file.writelines(json.dumps(keys) + "\n" for keys in batches)
                partial.write_text(json.dumps(states[0]))
                partial.replace(checkpoint)
            step += 1
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
