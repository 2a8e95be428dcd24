"""Says why reading will be slow or costly, with the figure and the cure."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace

from shardmix.catalog.opening import index_command
from shardmix.errors import ShardmixWarning, warn
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.plan import Layout
from shardmix.plan.shuffle import GROUP_SHARDS, STRANDS
from shardmix.read.shards import ShardTable
from shardmix.report.cost import Cost, CostModel, rest_of_epoch
from shardmix.util.arrays import Bools, Ints
from shardmix.util.text import describe_error, first_few

_MUCH_OVERHEAD = 1.5
_FEW_GROUPS = 4  # in a window
_MANY_REQUESTS = 4  # times those of lanes that fit the machines


def show(messages: Iterator[str], rank: int, world: int) -> None:
    """Show advice as warnings, on rank 0 alone. `messages` is a generator, so the other ranks do none of its work.

    Nothing that goes wrong here may stop rank 0, because the other ranks would go on and wait for it forever. That
    includes a filter which turns warnings into errors.
    """
    if rank != 0:
        return
    found: list[str] = []
    try:
        found.extend(messages)
    except Exception as error:
        found.append(
            f"The cost of reading could not be estimated ({describe_error(error)}). No batch depends on it."
        )
    for message in found:
        try:
            warn(message)
        except ShardmixWarning as warning:
            if world == 1:
                raise
            warnings.showwarning(warning, ShardmixWarning, __file__, 0)


def about_new_run(state: StreamState) -> Iterator[str]:
    """What the stop rule will do to this data, and what an index would add."""
    mixture = state.mixture
    if of_stop_rule := mixture.warnings():
        yield " ".join([f"stop: {mixture.spec.stop.name}.", *of_stop_rule])
    yield from about_counts_only(mixture, state.layout)


def about_counts_only(mixture: Mixture, layout: Layout) -> Iterator[str]:
    """What an index would add to large data that has none."""
    settings = mixture.settings
    by_access: dict[bool, dict[str, None]] = {True: {}, False: {}}
    for subset in mixture.subsets:
        catalog, sequential = subset.catalog, layout.is_sequential(subset)
        chosen = sequential and settings.subsets[catalog.name].access
        if (
            catalog.seekable
            and catalog.unindexed_bytes > settings.limits.auto_index_bytes
            and not chosen
        ):
            by_access[sequential][catalog.name] = None
    for sequential, names in by_access.items():
        if not names:
            continue
        command = (
            index_command(settings.subsets[next(iter(names))])
            if len(names) == 1
            else "shardmix index CONFIG"
        )
        start = f"The shards of {first_few(map(repr, names))} have counts but no offsets"
        if sequential:
            yield (
                f"{start}, so they are read from their start. An index would shuffle about {GROUP_SHARDS} places "
                f"together instead of {STRANDS} at most, and let a start or resume skip to its samples. Run this once: "
                f"{command}  (or set access: sequential to go on without this warning)"
            )
        else:
            yield (
                f"{start}, so seek access must first walk each shard that it touches, and the first batches can take "
                f"many minutes. Run this once: {command}"
            )


def about_cost(model: CostModel, samples: Ints, cost: Cost) -> Iterator[str]:
    shards = model.shards
    if model.crowding(samples) > 1:
        windows = model.windows(samples) / 2**20
        yield (
            f"The shuffle windows of one process take {windows:,.0f} MiB, which buffer_bytes cannot hold, so reads "
            f"will be small or repeated. Raise buffer_bytes to {math.ceil(2 * windows)}MiB, or lower shuffle_window."
        )
    if model.sharing > 1 and shards.buffered.any() and shards.settings.repeats == 1:
        yield (
            f"Processes share the {shards.layout.lanes} lanes, so reads will be small or repeated. Make lanes a "
            "multiple of ranks x workers."
        )
    yield from _about_long_groups(shards)
    if cost.overhead <= _MUCH_OVERHEAD:
        return
    figure = f"about {cost.overhead:.1f} bytes for each byte delivered"
    sparse = shards.ranged & (shards.spread > 1)
    if scattered := [
        join.catalog.description
        for own in shards.catalogs
        for join in own.read_joins
        if join.is_scattered
    ]:
        yield (
            f"The rows of {first_few(scattered)} are in another order than the samples that they are joined to, and "
            f"reading takes {figure}. Write them in the same order, with a file for each shard."
        )
        return
    if shards.grouped.any():
        yield (
            f"The row groups of {_names(shards, shards.grouped)} are decoded whole, and reading takes {figure}. "
            "Selections, many lanes and shuffle: false add to that, and smaller row groups lower it."
        )
    if shards.sequential.any():
        yield (
            f"The shards of {_names(shards, shards.sequential)} are read from their start, and reading takes {figure}. "
            "Store them uncompressed and run `shardmix index`, or use smaller shards or fewer lanes."
        )
    if sparse.any():
        yield (
            f"Selections in {_names(shards, sparse)} are scattered over remote shards, and reading fetches {figure}. "
            "Set cache, or copy the shards to a local disk."
        )
    elif not (shards.sequential | shards.grouped).any():
        yield f"Reads are so small that they fetch {figure}. Set cache, raise shuffle_window, or use fewer lanes."


def _names(shards: ShardTable, chosen: Bools) -> str:
    return first_few(
        sorted({subset.catalog.name for subset, own in zip(shards.subsets, chosen) if own})
    )


def _about_long_groups(shards: ShardTable) -> Iterator[str]:
    for subset, window, spread in (
        zip(shards.subsets, shards.window, shards.spread) if shards.settings.shuffle else ()
    ):
        groups = subset.catalog.groups
        if (
            groups
            and window < subset.size * subset.holds
            and window * spread < _FEW_GROUPS * groups.samples
        ):
            yield (
                f"The row groups of {subset.name!r} have about {groups.samples:,} rows, so a shuffle window mixes only "
                f"{window:,} neighbouring samples. If similar rows are stored together, raise shuffle_window and "
                "buffer_bytes, or write smaller row groups."
            )


def _about_ranks_out_of_step(state: StreamState, world: int) -> str:
    group_size = state.layout.group_size
    if group_size % world:
        cause, cure = (
            f"The state is planned for groups of {group_size} ranks",
            "Use a world size that divides that",
        )
    else:
        cause, cure = (
            f"The state lies inside a step of {world} ranks",
            "Go on with the world size that saved it",
        )
    if world != group_size and not state.mixture.settings.group_size:
        cure += ", or pass adapt=True"
    return f"{cause}, so these {world} get different subsets or buckets in a step, and wait for the slowest. {cure}."


def about_resume(state: StreamState, world: int, workers: int) -> Iterator[str]:
    """What it costs to go on with the lanes and the access of a saved state on these machines."""
    mixture, layout, processes = state.mixture, state.layout, world * max(1, workers)
    if layout.sequential:
        known = set(about_counts_only(mixture, replace(layout, sequential={})))
        yield from (advice for advice in about_counts_only(mixture, layout) if advice not in known)
    if mixture.settings.ranks_share_draws and not state.keeps_steps_whole(world):
        yield _about_ranks_out_of_step(state, world)
    if layout.lanes == processes:
        return
    steps, _, samples, _ = rest_of_epoch(state, world)
    samples = mixture.spec.stored(samples)
    numbers = range(state.position.next, state.position.next + steps * world, processes)
    model = CostModel(state, numbers)
    if (
        not numbers
        or not model.shards.buffered.any()
        or (model.sharing == 1 and model.crowding(samples) == 1)
    ):
        return
    # Ranks that share their draws need lanes in whole groups.
    group_size = world if mixture.settings.ranks_share_draws else layout.group_size
    fitting = replace(state, layout=mixture.layout(processes, group_size, layout))
    cost, usual = model.cost(samples), CostModel(fitting, numbers).cost(samples)
    more_requests = cost.fetched.requests / max(1, usual.fetched.requests)
    if cost.overhead > _MUCH_OVERHEAD * usual.overhead:
        figure = f"read about {cost.overhead:.1f} times the bytes that it delivers"
    elif more_requests > _MANY_REQUESTS:
        figure = f"make about {more_requests:.0f} times the usual number of requests"
    else:
        return
    cure = f"Resume with ranks x workers = {layout.lanes}"
    if not mixture.settings.lanes:
        cure += ", or pass adapt=True to cut the lanes anew"
    if model.crowding(samples) > 1:
        cure += f", or raise buffer_bytes to {math.ceil(2 * model.windows(samples) / 2**20)}MiB"
    machines = f"ranks x workers = {processes}"
    yield f"The state has {layout.lanes} lanes, and with {machines} this run will {figure}. {cure}."
