"""How a saved state records what each subset had given when its present draws began.

That is left out where the position implies it, as it does in a run's first stream. A state of
version 1 or 2 has only what is implied.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from shardmix.config.model import checked
from shardmix.plan.epochs import Position
from shardmix.plan.spec import PlanSpec
from shardmix.plan.tally import Given, Tally, items_delivered, items_used_before
from shardmix.util.arrays import Ints
from shardmix.util.compact import pack_json, unpack_json

_LARGEST_NUMBER = 2**60

_Amount = Annotated[float, Field(ge=0, le=_LARGEST_NUMBER)] | None
SavedGiven = tuple[_Amount, _Amount, _Amount]  # a `Given`, as any file has it
_Items = Annotated[int, Field(ge=0, le=_LARGEST_NUMBER)]
# An entry for each subset of the state, and then the subsets that have left the mix, by name. An
# entry is just the number of items used, if all three numbers of `Given` follow from that.
_SavedTally = tuple[list[_Items | SavedGiven], dict[str, SavedGiven]]


def save_tally(spec: PlanSpec, position: Position) -> str | None:
    """Return the `given` of a position as packed text, or None if the position implies it."""
    tally = position.given
    if tally == _implied(spec, position):
        return None
    given = tally.listed(spec)
    items = np.nan_to_num(np.rint(tally.passes_of(spec) * spec.sizes)).astype(np.int64)
    by_items = _of_items(spec, items).by_name()
    entries: list[int | Given] = []
    for name, count in zip(spec.names, items.tolist()):
        numbers = given.pop(name)
        entries.append(count if numbers == by_items[name] else numbers)
    return pack_json([entries, given])


def restore_tally(saved: str | None, spec: PlanSpec, position: Position) -> Tally:
    """Return the `given` of a saved position, or raise a ValueError if no run can have saved it."""
    if saved is None:
        return _implied(spec, position)
    parts: _SavedTally = checked(_SavedTally, unpack_json(saved), "given")
    entries, others = parts
    if len(entries) != len(spec.names):
        raise ValueError(f"it has {len(entries)} counts for {len(spec.names)} subsets")
    items = np.array([entry if isinstance(entry, int) else 0 for entry in entries], np.int64)
    listed = {name: entry for name, entry in zip(spec.names, entries) if isinstance(entry, tuple)}
    return Tally.of(others | _of_items(spec, items).by_name() | listed)


def _of_items(spec: PlanSpec, items: Ints) -> Tally:
    """Return the tally of subsets that have delivered every copy of all items that they used."""
    return Tally().plus(spec, items * spec.rules.repeats, items)


def _implied(spec: PlanSpec, position: Position) -> Tally:
    """Return the `given` that a position must have, or else one with unknown numbers.

    Earlier streams may have had any weights, samples and world size, which leave no trace.
    """
    change = position.change
    is_first_stream = position.is_first_stream(spec.stop)
    if change is None and (is_first_stream or not position.batches_before):
        return Tally()
    if change is None or not is_first_stream or spec.rules.scales:
        return Tally.unknown(spec.names)

    # The passes tell, unless a subset was removed, or has grown after its first pass. The draws
    # then do not add up to those of the batches so far.
    draws = change.progress(spec).draws
    adds_up = draws.sum() * spec.rules.repeats == change.batch * spec.draws_per_batch
    # A few added samples, however, may have fitted into the short batch at the end of a pass.
    may_have_grown = spec.rules.per_subset and (draws >= spec.draws_per_pass).any()
    if not adds_up or may_have_grown:
        return Tally.unknown(spec.names)
    delivered = items_delivered(spec, change, draws) * spec.rules.repeats
    return Tally().plus(spec, delivered, items_used_before(spec, change))
