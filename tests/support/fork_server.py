"""The process behind forked_ranks.py. For each job on its input it forks the ranks, and prints their exit statuses.

It imports nothing of shardmix, so each rank does that for itself, and ends as any Python program does.
"""

import gc
import json
import os
import runpy
import signal
import sys

import numpy as np
import torch._dynamo  # every optimizer imports it


def run_rank(job, rank):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{job['folder']}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(job["env"])
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(job["ranks"])))
    sys.argv = job["argv"]
    sys.path[0] = os.path.dirname(sys.argv[0])
    np.random.seed()
    torch.seed()  # Ranks must not agree just because they have one parent.
    runpy.run_path(sys.argv[0], run_name="__main__")


def wait_for(running):
    """Returns the statuses of some ranks. If one fails, the others are killed, since they would wait for it."""
    statuses = []
    while running:
        pid, status = os.wait()
        running.remove(pid)
        statuses.append(os.waitstatus_to_exitcode(status))
        if status:
            for other in running:
                os.kill(other, signal.SIGKILL)
    return statuses


def main():
    gc.freeze()
    for line in sys.stdin:
        job, running = json.loads(line), []
        for rank in range(job["ranks"]):
            pid = os.fork()
            if not pid:
                return run_rank(job, rank)
            running.append(pid)
        print(json.dumps(wait_for(running)), flush=True)


if __name__ == "__main__":
    main()
