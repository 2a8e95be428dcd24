"""All that the tests of recorded orders know of shardmix's insides. When those move, only this file follows."""

import importlib
import os
import pkgutil
from dataclasses import replace

import shardmix.plan
from shardmix.catalog.selecting.values import lookup
from shardmix.formats.base import ShardFormat
from shardmix.mixture import saving
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Position
from shardmix.plan.randomness import key_of
from shardmix.plan.tally import Tally

# The orders of buckets and of packing have their records in test_released_formats.py.
PLAN_MODULES = [
    f"plan.{own.name}" for own in pkgutil.iter_modules(shardmix.plan.__path__) if own.name not in ("buckets", "packing")
]
# These size the shuffle of rows. A state keeps its own sizes, and test_released_formats.py has such states.
OF_ROWS = ("_LEAST_SAMPLE_BYTES", "_LEAST_DECODED_BYTES", "_PROBED_ROWS", "_PROBED_ROW_BYTES")


def start_runs_in_order(monkeypatch, version):
    """Give new runs the order of an earlier release, as if they had loaded its state before their first step."""
    monkeypatch.setattr(Mixture.layout, "__defaults__", (version,))


def learn_once_of_linked_shards(monkeypatch):
    """Index each file and gather its values once, however many shards are hard links to it."""
    first_links, gathered = {}, {}
    cache_path, blocks = ShardFormat.cache_path, lookup._blocks

    def first_link(url):
        return first_links.setdefault(os.stat(url).st_ino, url)

    def shared_path(shard_format, storage, url, suffix):
        return cache_path(shard_format, storage, first_link(url), suffix)

    def shared_blocks(catalog, shard, storage, values):
        key = first_link(catalog.url(shard)), *values
        if key not in gathered:
            gathered[key] = list(blocks(catalog, shard, storage, values))
        yield from gathered[key]

    monkeypatch.setattr(ShardFormat, "cache_path", shared_path)
    monkeypatch.setattr(lookup, "_blocks", shared_blocks)


def after_new_weights(loader, state):
    """The state that 0.1.0 saved right after ``load_state_dict(state, new_weights=True)``, which started new passes.

    That call is gone, but such states must go on. Some records have only the state from before the call.
    """
    saved, mixture, world = saving.SavedRun.parse(state), loader.dataset.core.mixture, loader.dataset.core.ranks.world
    epochs, at, given = mixture.epochs(saved.keys.group), saved.position(), Tally.unknown(mixture.spec.names)
    if at.next == at.start:
        position = epochs.restart_passes(at, world, given)
    else:
        generation = key_of(at.generation, at.epoch, at.next)
        clock = at.batches_before + at.next
        position = Position(at.epoch, at.start - at.next, at.end - at.next, 0, clock, generation, given=given)
        if mixture.spec.stop.down_samples:
            first_repeat = epochs.epoch_draws(position).end.batches * mixture.settings.repeats
            position = replace(position, end=min(position.end, first_repeat))
    layout = mixture.layout(saved.keys.lanes, saved.keys.group, saved.order_version)
    return saving.save(StreamState(mixture, layout, position), mixture, saved.keys.after_epoch)


def numbers_left(loader, rank, world):
    """The numbers of the global batches that a rank has left in the loader's epoch."""
    return loader._current().batch_numbers(rank, world)


def planned(loader, numbers, stretches):
    """What the process that reads `numbers` would be given in some stretches of them, without opening a shard.

    Each batch is a dict of plain values. A sample is its number in its subset's stored order.
    """
    state = loader._current()
    plan, names = state.plan(numbers), state.mixture.spec.names
    for stretch in stretches:
        batches = plan.batches(stretch)
        for number, scale, start, stop in zip(stretch, batches.scales, batches.bounds, batches.bounds[1:]):
            yield {
                "number": number,
                "scale": list(scale or ()),
                "subsets": [names[subset] for subset in batches.subset[start:stop].tolist()],
                "samples": batches.sample[start:stop].tolist(),
                "pad": batches.pad[start:stop].tolist(),
            }


def _modules():
    return [
        importlib.import_module(f"shardmix.{name}") for name in [*PLAN_MODULES, "mixture.sizing", "catalog.measuring"]
    ]


def constants():
    """The named numbers of the plan, and of the measuring of samples that sizes its shuffle."""
    return {
        name: value
        for module in _modules()
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, int | float) and name not in (*OF_ROWS, "TYPE_CHECKING")
    }


def set_constant(monkeypatch, name, value):
    """Change a constant where it is defined, and in each module that has imported it by name."""
    for module in _modules():
        if name in vars(module):
            monkeypatch.setattr(module, name, value)
