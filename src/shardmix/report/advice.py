"""Says why reading will be slow or costly, with the figure and the cure.

Each ``about_...`` function is a generator of messages, and does its work only when it is iterated.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardmix.catalog.indexing.counting import index_command
from shardmix.errors import ShardmixWarning, warn
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.plan import Layout
from shardmix.plan.shuffle import GROUP_SHARDS, STRANDS
from shardmix.read.shards import Access, ShardTable
from shardmix.report.cost import Cost, CostModel, rest_of_epoch
from shardmix.util.arrays import Bools, Ints
from shardmix.util.text import describe_error, first_few

# The limits beyond which a cost is worth a warning.
_MAX_OVERHEAD = 1.5  # bytes that are read for each byte that is needed
_NOTABLE_THINNING = 1.05  # the same, for what the used samples of `after` add
_MAX_REQUEST_RATIO = 4  # requests for each one that lanes which fit the machines would take


def show(messages: Iterator[str], rank: int, world: int) -> None:
    """Show advice as warnings, on rank 0 alone. The other ranks never iterate `messages`.

    Nothing that goes wrong here may stop rank 0, because the other ranks would go on and wait for
    it forever. That includes a filter which turns warnings into errors.
    """
    if rank != 0:
        return
    advice: list[str] = []
    try:
        advice.extend(messages)
    except Exception as error:
        advice.append(
            f"The cost of reading could not be estimated ({describe_error(error)}). No batch "
            "depends on it."
        )
    for message in advice:
        try:
            warn(message)
        except ShardmixWarning as warning:
            if world == 1:
                raise
            warnings.showwarning(warning, ShardmixWarning, __file__, 0)


def about_new_run(state: StreamState) -> Iterator[str]:
    """Say what the stop rule will do to this data, and what an index would add."""
    mixture = state.mixture
    if stop_warnings := mixture.warnings():
        yield " ".join([f"stop: {mixture.spec.stop.name}.", *stop_warnings])
    yield from about_counts_only(mixture, state.layout)


def about_counts_only(mixture: Mixture, layout: Layout) -> Iterator[str]:
    """Say what an index would add to large subsets whose shards have only counts."""
    settings = mixture.settings
    scanned: list[str] = []
    walked: list[str] = []
    for subset in mixture.subsets:
        catalog = subset.catalog
        if not catalog.seekable or catalog.unindexed_bytes <= settings.limits.auto_index_bytes:
            continue
        if not layout.is_sequential(subset):
            walked.append(catalog.name)
        elif not settings.subsets[catalog.name].access:  # or else the user has chosen to scan
            scanned.append(catalog.name)

    if scanned:
        problem, command = _missing_index(mixture, scanned)
        yield (
            f"{problem}, so they are read from their start. An index would shuffle about "
            f"{GROUP_SHARDS} places together instead of {STRANDS} at most, and let a start or "
            f"resume skip to its samples. Run this once: {command}  (or set access: sequential to "
            "go on without this warning)"
        )
    if walked:
        problem, command = _missing_index(mixture, walked)
        yield (
            f"{problem}, so seek access must first walk each shard that it touches, and the first "
            f"batches can take many minutes. Run this once: {command}"
        )


def _missing_index(mixture: Mixture, names: list[str]) -> tuple[str, str]:
    """Return the clause that says which subsets lack an index, and the command that writes it."""
    names = list(dict.fromkeys(names))  # the values of a `split_by` share one name here
    problem = f"The shards of {first_few(map(repr, names))} have counts but no index"
    if len(names) > 1:
        return problem, "shardmix index CONFIG"
    return problem, index_command(mixture.settings.subsets[names[0]])


def about_cost(model: CostModel, samples: Ints, cost: Cost) -> Iterator[str]:
    """Say which settings, or what about the data, make reading cost much more than it must.

    Args:
        model: The model of one process's reading.
        samples: How many samples all processes together read of each subset.
        cost: What the `model` estimates for these `samples`.
    """
    shards = model.shards
    if model.crowding(samples) > 1:
        other_cure = ", or lower shuffle_window" if shards.window.max() > 1 else ""
        yield (
            f"The shuffle windows of one process take {model.windows(samples) / 2**20:,.0f} MiB, "
            "which buffer_bytes cannot hold, so reads will be small or repeated. Raise "
            f"buffer_bytes to {_enough_buffer(model, samples)}{other_cure}."
        )
    if model.sharing > 1 and shards.is_buffered.any() and shards.settings.repeats == 1:
        yield (
            f"Processes share the {shards.layout.lanes} lanes, so reads will be small or repeated. "
            "Make lanes a multiple of ranks x workers."
        )
    if cost.overhead > _MAX_OVERHEAD:
        factors = model.factors_of_used(samples)
        is_thinned = factors > _NOTABLE_THINNING
        if is_thinned.any():
            yield (
                f"What after leaves of {_subset_names(shards, is_thinned)} lies among used "
                f"samples, and reading takes about {cost.overhead:.1f} bytes for each byte "
                "delivered. The used samples' part of that ends with the first pass."
            )
        if cost.overhead > _MAX_OVERHEAD * factors.max():
            yield from _about_overhead(shards, cost.overhead)


def _enough_buffer(model: CostModel, samples: Ints) -> str:
    """Return a value for `buffer_bytes` that holds one process's shuffle windows."""
    return f"{math.ceil(2 * model.windows(samples) / 2**20)}MiB"


def _about_overhead(shards: ShardTable, overhead: float) -> Iterator[str]:
    """Say why many more bytes are read than delivered."""
    figure = f"about {overhead:.1f} bytes for each byte delivered"
    joins = [join for catalog in shards.catalogs for join in catalog.read_joins]
    scattered_joins = [join.catalog.description for join in joins if join.is_scattered]
    if scattered_joins:
        yield (
            f"The rows of {first_few(scattered_joins)} are in another order than the samples that "
            f"they are joined to, and reading takes {figure}. Write them in the same order, with a "
            "file for each shard."
        )
        return

    has_token_files = np.array(
        [
            shards.settings.subsets[shards.subsets[subset].catalog.name].has_token_files
            for subset in shards.subset_of.tolist()
        ]
    )
    if has_token_files.any():
        yield (
            f"Reading the token files of {_subset_names(shards, has_token_files)} passes tokens "
            f"that are not due, and takes {figure}. Selections, windows that do not fit and "
            "shuffle: false add to that."
        )
    has_row_groups = (shards.access == Access.SECTIONS) & ~has_token_files
    if has_row_groups.any():
        names = _subset_names(shards, has_row_groups)
        yield (
            f"The row groups of {names} are decoded whole, and reading takes {figure}. Selections, "
            "many lanes and shuffle: false add to that, and smaller row groups lower it."
        )
    if Access.SEQUENTIAL in shards.access:
        names = _subset_names(shards, shards.access == Access.SEQUENTIAL)
        yield (
            f"The shards of {names} are read from their start, and reading takes {figure}. Store "
            "them uncompressed and run `shardmix index`, or use smaller shards or fewer lanes."
        )
    has_remote_selection = (shards.access == Access.RANGES) & (shards.spread > 1)
    if has_remote_selection.any():
        yield (
            f"Selections in {_subset_names(shards, has_remote_selection)} are scattered over "
            f"remote shards, and reading fetches {figure}. Set cache, or copy the shards to a "
            "local disk."
        )
    elif not shards.is_scanned.any():
        yield (
            f"Reads are so small that they fetch {figure}. Set cache, raise shuffle_window, or use "
            "fewer lanes."
        )


def _subset_names(shards: ShardTable, mask: Bools) -> str:
    names = {shards.catalogs[catalog].name for catalog in shards.catalog_of[mask].tolist()}
    return first_few(sorted(names))


def about_resume(state: StreamState, world: int, workers: int) -> Iterator[str]:
    """Say what it costs to go on with a saved state's lanes and access on these machines."""
    if state.has_ended:
        return
    mixture = state.mixture
    layout = state.layout
    if layout.sequential:
        # What holds without the state's access was said when the mix was built.
        already_said = set(about_counts_only(mixture, replace(layout, sequential={})))
        for message in about_counts_only(mixture, layout):
            if message not in already_said:
                yield message
    if mixture.settings.ranks_share_draws and not state.keeps_steps_whole(world):
        yield from _about_ranks_out_of_step(state, world)
    processes = world * max(1, workers)
    if layout.lanes != processes:
        yield from _about_mismatched_lanes(state, world, processes)


def _about_ranks_out_of_step(state: StreamState, world: int) -> Iterator[str]:
    group_size = state.layout.group_size
    if group_size % world:
        cause = f"The state is planned for groups of {group_size} ranks"
        cure = "Use a world size that divides that"
    else:
        cause = f"The state lies inside a step of {world} ranks"
        cure = "Go on with the world size that saved it"
    if world != group_size and not state.mixture.settings.group_size:
        cure += ", or pass adapt=True"
    yield (
        f"{cause}, so these {world} get different subsets or buckets in a step, and wait for the "
        f"slowest. {cure}."
    )


def _about_mismatched_lanes(state: StreamState, world: int, processes: int) -> Iterator[str]:
    """Compare the cost of the state's lanes with that of one lane for each of the `processes`."""
    mixture = state.mixture
    layout = state.layout
    if not state.epochs.can_fill(state.position, world):
        return
    rest = rest_of_epoch(state, world)
    samples = mixture.spec.stored(rest.samples)
    first = state.position.next
    batches_of_one_process = range(first, first + rest.steps * world, processes)
    model = CostModel(state, batches_of_one_process)
    if not batches_of_one_process or not model.shards.is_buffered.any():
        return
    windows_fit = model.crowding(samples) == 1
    if windows_fit and model.sharing == 1:
        return

    # Ranks that share their draws need lanes in whole groups.
    group_size = world if mixture.settings.ranks_share_draws else layout.group_size
    ideal_layout = mixture.layout_like(replace(layout, lanes=processes, group_size=group_size))
    ideal_state = replace(state, layout=ideal_layout)
    ideal_cost = CostModel(ideal_state, batches_of_one_process).cost(samples)
    cost = model.cost(samples)
    request_ratio = cost.fetched.requests / max(1, ideal_cost.fetched.requests)
    if cost.overhead > _MAX_OVERHEAD * ideal_cost.overhead:
        figure = f"read about {cost.overhead:.1f} times the bytes that it delivers"
    elif request_ratio > _MAX_REQUEST_RATIO:
        figure = f"make about {request_ratio:.0f} times the usual number of requests"
    else:
        return

    cure = f"Resume with ranks x workers = {layout.lanes}"
    if not mixture.settings.lanes:
        cure += ", or pass adapt=True to plan new lanes"
    if not windows_fit:
        cure += f", or raise buffer_bytes to {_enough_buffer(model, samples)}"
    yield (
        f"The state has {layout.lanes} lanes, and with ranks x workers = {processes} this run will "
        f"{figure}. {cure}."
    )
