"""One check of exact resume, for every mode."""

import json

import torch

import shardmix
from tests.support.data import keys_of


def plain(batch):
    """A batch as comparable data, without its addresses."""
    keys_of([batch])
    return {name: v.tolist() if torch.is_tensor(v) else v for name, v in batch.items() if name != "__url__"}


def loaders(subsets, world, workers=0, state=None, **settings):
    found = []
    for rank in range(world):
        mix = shardmix.Mixer(subsets, rank=rank, world_size=world, **settings)
        found.append(shardmix.Loader(mix, num_workers=workers))
        if state is not None:
            found[-1].load_state_dict(state)
    return found


def steps(ranks):
    """The rest of the epoch, as each step's batches and the state after it, which all ranks must agree on."""
    for batches in zip(*ranks, strict=True):
        states = [json.dumps(loader.state_dict()) for loader in ranks]
        assert len(set(states)) == 1
        yield [plain(batch) for batch in batches], json.loads(states[0])


def global_epoch(ranks):
    return [batch for batches, _ in steps(ranks) for batch in batches]


def check_resume(subsets, **settings):
    """Resumes at every step of two epochs, and on other ranks and workers. Returns the two epochs' batches."""
    settings = {"lanes": 6, "group_size": 6, **settings}
    [loader] = loaders(subsets, 1, **settings)
    epochs, places = [], [(0, 0, loader.state_dict())]
    for epoch in range(3):
        length, found = len(loader), list(steps([loader]))
        assert len(found) == length
        epochs.append([batch for [batch], _ in found])
        places += [(epoch + done // length, done % length, state) for done, (_, state) in enumerate(found, 1)]
    assert epochs[0] != epochs[1]

    [resumed] = loaders(subsets, 1, **settings)
    for epoch, done, state in places[: len(epochs[0]) + len(epochs[1]) + 1]:
        assert len(json.dumps(state)) < 1000 + 100 * len(state["subsets"])
        resumed.load_state_dict(state)
        assert (resumed.epoch, len(resumed), resumed.state_dict()) == (epoch, len(epochs[epoch]), state)
        resumed.set_epoch(epoch)
        whole = done % 7 == 0 or len(epochs[epoch]) - done < 3
        rest = epochs[epoch][done:] if whole else epochs[epoch][done : done + 2]
        assert [plain(batch) for _, batch in zip(range(len(rest) + whole), resumed)] == rest
        if whole and epoch < 2:
            assert plain(next(iter(resumed))) == epochs[epoch + 1][0]

    stop = settings.get("stop")
    middle = len(epochs[0]) // 2
    middle -= middle % 6 if settings.get("sync_ranks") or settings.get("scales") else 0
    for world, workers, done in [(2, 2, None), (3, 1, None), (3, 0, middle), (2, 1, middle)]:
        state = None if done is None else places[done][2]
        found, rest = global_epoch(loaders(subsets, world, workers, state, **settings)), epochs[0][done:]
        assert found[: len(rest)] == rest[: len(found)]
        if isinstance(stop, dict) and "steps" in stop and not done:
            assert len(found) == stop["steps"] * world
        else:
            assert len(found) == (len(rest) // world if stop == "down" else -(-len(rest) // world)) * world
    return epochs[:2]
