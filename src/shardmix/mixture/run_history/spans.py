"""Writes a span's lines, and rebuilds its plan from them.

A span's line has the saved state at its first step, and the settings of the order that a state only
hashes. It names a line with each subset's items, and that names a line with their shards. Those two
kinds are written once, however many spans have them.
"""

import functools
import hashlib
import json
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.listing import ROW
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.lengths.editions import trusted_lengths
from shardmix.config.model import Model, checked
from shardmix.config.order import OrderSettings
from shardmix.config.subset import SampleSettings
from shardmix.config.values import Whole
from shardmix.errors import StateError
from shardmix.formats.registry import FORMATS
from shardmix.formats.tokens.summaries import TOKEN_BYTES
from shardmix.mixture import saving
from shardmix.mixture.earlier_plan import saved_shares, stand_in
from shardmix.mixture.items.base import Items
from shardmix.mixture.items.recording import ItemsRecord, record_items, restore_items
from shardmix.mixture.items.used_samples import Shard, matches, shards_of
from shardmix.mixture.items.used_tokens import token_shards_of
from shardmix.mixture.loading import saved_position
from shardmix.mixture.mark import Mark
from shardmix.mixture.mixture import Mixture, rules_of
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.run_history.file import HistoryFile, SpanLine
from shardmix.mixture.run_history.numbering import Numbering
from shardmix.mixture.saving import SavedRun
from shardmix.mixture.stream_state import StreamState
from shardmix.mixture.subsets import MixedSubset, SplitValue, subset_of_items
from shardmix.plan.epochs import EarlierRun, Epochs, Position
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec, SubsetSpec
from shardmix.plan.tally import Tally
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Floats, Ints, ceil_div, starts_of
from shardmix.util.compact import pack_json, unpack_json

_ANY_SAMPLE_BYTES = 2**10  # a state has the shuffle's sizes, so a plan asks only that it is not 0

_items_ids: weakref.WeakKeyDictionary[Items, str] = weakref.WeakKeyDictionary()
_shards_ids: weakref.WeakKeyDictionary[Catalog, str] = weakref.WeakKeyDictionary()


class _ShardsRecord(Model):
    """The keys of a line of shards."""

    format_name: str
    shards: str  # packed JSON, with a `Shard` for each
    stretch_tokens: Whole = 0  # as in a `Catalog`. If it is not 0, the shards' counts are of tokens


class Stream(NamedTuple):
    """A plan, and a position in it. Only some of its subsets may be `MixedSubset`s."""

    epochs: Epochs
    layout: Layout
    position: Position


class Span(ABC):
    """Some steps in a row, on so many ranks, that follow from one position.

    Attributes:
        follows: Where the run stood before it. The `step` of that is its first.
        world: The number of ranks.
        numbering: The numbers that its steps go by.
        first_batch: Its first global batch.
        batches_sharing_a_draw: A change moves on to a multiple of at most so many.
        subsets: Is equal in the spans that have the same subsets with the same items.
    """

    follows: Mark
    world: int
    numbering: Numbering
    first_batch: int
    batches_sharing_a_draw: int
    subsets: Hashable

    def goes_on_from(self, earlier: "Span") -> bool:
        """Tell whether it has the subsets of the span before it, and begins where that ended."""
        steps = self.follows.step - earlier.follows.step
        gap = self.first_batch - (earlier.first_batch + steps * earlier.world)
        is_next = self.follows.delivered_until == self.follows.step
        return (
            is_next and 0 <= gap < self.batches_sharing_a_draw and self.subsets == earlier.subsets
        )

    @abstractmethod
    def start(self, wanted: Collection[str] | None) -> Stream:
        """Return its first position, with the items of these subsets of the config, or of all."""

    def epochs_in(self, start: Stream, steps: range) -> Iterator[tuple[Position, range]]:
        """Yield some of its steps epoch by epoch, each time with the position of the first."""
        epochs, _, position = start
        step = self.follows.step
        while True:
            stop = min(step + epochs.steps_left(position, self.world), steps.stop)
            first = max(step, steps.start)
            if first < stop:
                yield self._after(position, first - step), range(first, stop)
            if stop >= steps.stop:
                return
            position = epochs.next_epoch(self._after(position, stop - step), self.world)
            step = stop

    def _after(self, position: Position, steps: int) -> Position:
        return replace(position, next=position.next + steps * self.world)


class KeptSpan(Span):
    """A span of this process. It keeps no draw tables, since those are large and soon made."""

    def __init__(self, follows: Mark, world: int, state: StreamState, numbering: Numbering) -> None:
        self.follows = follows
        self.world = world
        self.numbering = numbering
        self.first_batch = state.position.next
        self.batches_sharing_a_draw = state.layout.group_size * state.mixture.spec.rules.repeats
        self.subsets = tuple(subset.items for subset in state.mixture.subsets)
        self.samples = state.mixture.overrides.samples
        self.lanes_times_subsets = state.layout.lanes * len(state.mixture.subsets)
        self._spec = state.mixture.spec
        self._earlier = state.epochs.earlier
        self._layout = state.layout
        self._position = state.position

    def start(self, wanted: Collection[str] | None) -> Stream:
        epochs = Epochs(self._spec, self._layout.group_size, self._earlier)
        return Stream(epochs, self._layout, self._position)


# Writing


def _id_of(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()


def _shards_id(catalog: Catalog) -> str:
    if catalog not in _shards_ids:
        columns = (catalog.rows[column].tobytes() for column in ("count", "mark", "size"))
        of_rows = hashlib.blake2b(b"".join(columns)).hexdigest()
        if catalog.stretch_tokens:
            of_rows += f" {catalog.stretch_tokens}"
        _shards_ids[catalog] = _id_of(catalog.format.name, catalog.names_digest, of_rows)
    return _shards_ids[catalog]


def _items_id(subset: MixedSubset) -> str:
    items = subset.items
    if items not in _items_ids:
        kept = items.unused.kept_digest if items.unused else None
        _items_ids[items] = _id_of(
            _shards_id(subset.catalog),
            [value.name for value in subset.shown],
            [subset.size, items.fingerprint(), items.saved_settings(), kept],
        )
    return _items_ids[items]


def span_line(
    follows: Mark, state: StreamState, world: int, numbering: Numbering
) -> tuple[str, dict[str, Any]]:
    """Return a span's id and the keys of its line. Spans that differ in any way differ in both."""
    mixture = state.mixture
    subsets = [
        (subset.name, subset.catalog.name, _items_id(subset), state.layout.is_sequential(subset))
        for subset in mixture.subsets
    ]
    # Each line has the passes themselves, since replaying a list of changes for each would be slow.
    if change := state.position.change:
        state = replace(
            state, position=replace(state.position, change=replace(change, history=None))
        )
    line = {
        "follows": follows,
        "world": world,
        "order": _order_settings(mixture.settings),
        "subsets": subsets,
        "state": saving.save(state, mixture),
    }
    if earlier := state.epochs.earlier:
        line["after"] = earlier.steps, earlier.steps_in_epoch
    if numbering != Numbering():
        line["numbering"] = numbering
    return _id_of(line), line


def write_subsets(file: HistoryFile, mixture: Mixture) -> None:
    """Append those lines of a mixture's subsets that the file does not have yet."""
    for subset in mixture.subsets:
        _write_subset(file, subset, mixture.settings.drop_last)


def _write_subset(file: HistoryFile, subset: MixedSubset, drop_last: bool) -> None:
    catalog = subset.catalog
    if not file.has("shards", _shards_id(catalog)):
        listed = pack_json(_shards_as_in(catalog, catalog))
        shards: dict[str, Any] = {"format_name": catalog.format.name, "shards": listed}
        if catalog.stretch_tokens:
            shards["stretch_tokens"] = catalog.stretch_tokens
        file.append("shards", _shards_id(catalog), shards)
    if not file.has("items", _items_id(subset)):
        values = [value.name for value in subset.shown]
        known = {"shards": _shards_id(catalog), "values": values, "drop_last": drop_last}
        file.append("items", _items_id(subset), known | record_items(subset.items))


def _shards_as_in(recorded: Catalog, catalog: Catalog) -> list[Shard]:
    """Describe a catalog's shards in the unit that a history has for the `recorded` catalog."""
    return token_shards_of(catalog) if recorded.stretch_tokens else shards_of(catalog)


def _order_settings(settings: OrderSettings) -> dict[str, Any]:
    """Return the settings of the order as a config has them."""
    written = settings.model_dump(mode="json", include=set(OrderSettings.model_fields))
    del written["given_stop"]
    stop = settings.stop
    options = stop.model_dump(mode="json").get(stop.rule)
    return written | {"stop": {stop.rule: options}, "sync_ranks": settings.ranks_share_draws}


# Reading


class PastData:
    """Makes the subsets of recorded spans, and relates their shards to those of the present mix.

    Args:
        mixture: The present mix.
        file: The history, if there is one.
    """

    def __init__(self, mixture: Mixture, file: HistoryFile | None) -> None:
        self.mixture = mixture
        self._file = file
        self._subsets: dict[tuple[str, str], MixedSubset] = {}  # by name and id
        self._catalogs: dict[tuple[str, str], Catalog] = {}
        self._shards: dict[Catalog, list[Shard]] = {}  # of those catalogs
        self._present_shards: dict[Catalog, Ints] = {}

    def present_catalog(self, name: str) -> Catalog | None:
        """Return the shards of a subset of the config, even if that has no weight now."""
        catalogs = {catalog.name: catalog for catalog in self.mixture.catalogs}
        if name in catalogs or name not in self.mixture.settings.subsets:
            return catalogs.get(name)
        [opened] = self.mixture.opener.open([name], {})
        return opened.catalog

    def present_like(self, catalog: Catalog) -> Catalog | None:
        """Return the present shards of a span's subset. They have documents if the span's had."""
        present = self.present_catalog(catalog.name)
        if present is None or catalog.stretch_tokens:
            return present
        opener = self.mixture.opener
        return opener.document_views.of(present, opener.settings)

    def storage_of(self, catalog: Catalog) -> Storage:
        """Return what reads a present catalog."""
        return Storage(catalog.storage_options, self.mixture.settings)

    def present_shards(self, catalog: Catalog) -> Ints:
        """Return the number that each shard of a span's catalog has now, or -1 if it is gone."""
        if catalog not in self._shards:
            return np.arange(len(catalog.rows))
        if catalog not in self._present_shards:
            past = self._shards[catalog]
            numbers = self._present_shards[catalog] = np.full(len(past), -1)
            present_catalog = self.present_like(catalog)
            present = _shards_as_in(catalog, present_catalog) if present_catalog else []
            for shard, past_shard in matches(past, present).items():
                if present[shard].may_equal(past[past_shard]):
                    numbers[past_shard] = shard
        return self._present_shards[catalog]

    def lengths_of(self, catalog: Catalog) -> Lengths:
        """Return the lengths of the samples of a span's catalog, as the present mix has them."""
        present = self.present_like(catalog)
        lengths = present and self.mixture.opener.lengths_of(present, self.storage_of(present))
        if not (present and lengths):
            raise StateError(f"{catalog.description} was packed, and this mix lacks its lengths")
        if present is catalog:
            return lengths
        lengths = trusted_lengths(present, lengths, self.storage_of(present))
        return _MovedLengths(lengths, catalog, self.present_shards(catalog))

    def subset(self, name: str, configured: str, items_id: str) -> MixedSubset:
        """Return a recorded subset: the present one if that is the same, or else one made anew."""
        if (name, items_id) not in self._subsets:
            present = next((found for found in self.mixture.subsets if found.name == name), None)
            is_same = (
                present and present.catalog.name == configured and _items_id(present) == items_id
            )
            found = present if present and is_same else self._restored(name, configured, items_id)
            self._subsets[name, items_id] = found
        return self._subsets[name, items_id]

    def _restored(self, name: str, configured: str, items_id: str) -> MixedSubset:
        assert self._file is not None
        record = self._file.read("items", items_id, ItemsRecord)
        catalog = self._catalog(configured, record.shards)
        items = restore_items(record, catalog, functools.partial(self.lengths_of, catalog))
        shown = tuple(SplitValue(value, None) for value in record.values)
        return subset_of_items(name, items, shown, SampleSettings())

    def _catalog(self, name: str, shards_id: str) -> Catalog:
        """Return a catalog with the counts of recorded shards. Its addresses are only for show."""
        assert self._file is not None
        if (name, shards_id) in self._catalogs:
            return self._catalogs[name, shards_id]
        record = self._file.read("shards", shards_id, _ShardsRecord)
        shards: list[Shard] = checked(list[Shard], unpack_json(record.shards))
        addresses = ["/".join(shard.path).encode("utf-8", "surrogateescape") for shard in shards]
        rows = np.zeros(len(shards), ROW)
        rows["count"] = [shard.samples for shard in shards]
        if record.stretch_tokens:
            rows["length"] = rows["count"] * TOKEN_BYTES
            rows["count"] = ceil_div(rows["count"], record.stretch_tokens)
        catalog = self._catalogs[name, shards_id] = replace(
            self.mixture.catalogs[0],
            name=name,
            format=FORMATS[record.format_name],
            url_bytes=np.frombuffer(b"".join(addresses), np.uint8),
            url_starts=starts_of(list(map(len, addresses))),
            rows=rows,
            starts=starts_of(rows["count"]),
            joins=(),
            sample_bytes=_ANY_SAMPLE_BYTES,
            stretch_tokens=record.stretch_tokens,
        )
        self._shards[catalog] = shards
        return catalog


class _MovedLengths(Lengths):
    """The present lengths, under the numbers that the shards had in an earlier catalog."""

    def __init__(self, present: Lengths, catalog: Catalog, present_shards: Ints) -> None:
        self.source = present.source
        self._present = present
        self._catalog = catalog
        self._present_shards = present_shards

    def of_samples(self, shard: int, indexes: Ints, entries: Ints | None = None) -> Floats:
        if self._present_shards[shard] < 0:
            raise StateError(
                f"{self._catalog.describe_shard(shard)}: this mix lacks the shard, and its lengths "
                "decide which row a document was packed into. Give `shardmix plan --history` the "
                "config of that time"
            )
        return self._present.of_samples(int(self._present_shards[shard]), indexes, entries)


class RecordedSpan(Span):
    """A span of the file. Its state is read anew for each use, since there may be thousands."""

    def __init__(self, file: HistoryFile, span: str, data: PastData) -> None:
        self._read: Callable[[], SpanLine] = functools.partial(file.read, "span", span, SpanLine)
        self._file = file
        self._data = data
        line = self._read()
        self.follows = line.follows
        self.world = line.world
        self.numbering = line.numbering
        self.first_batch = line.state.next
        self.batches_sharing_a_draw = line.state.group * line.order.repeats
        self.subsets = hash(tuple((name, items_id) for name, _, items_id, _ in line.subsets))

    def start(self, wanted: Collection[str] | None) -> Stream:
        line = self._read()
        try:
            return self._rebuilt(line, wanted)
        except (ValueError, LookupError, zlib.error) as error:
            raise self._file.corrupt(error) from None

    def _rebuilt(self, line: SpanLine, wanted: Collection[str] | None) -> Stream:
        saved = SavedRun.parse(dict(line.state))
        rows = saved.rows(name for name, *_ in line.subsets)
        subsets: list[SubsetSpec] = []
        known = set()
        row_length = int(str(line.state.settings.get("pack", 0)).split()[0])
        for name, configured, items_id, _ in line.subsets:
            row = rows[name]
            if wanted is not None and configured not in wanted:
                without_items = stand_in(name, row, saved, self._data.mixture)
                subsets.append(replace(without_items, row_length=row_length))
                continue
            subset = self._data.subset(name, configured, items_id)
            if subset.size != row.samples:
                raise ValueError("a subset's items are not those of its state")
            subsets.append(replace(subset, batch_size=row.batch_size, max_passes=row.max_passes))
            known.add(name)

        rules = rules_of(line.order, Overrides(bounds=saved.era.edits.bounds))
        spec = PlanSpec(rules, subsets, *saved_shares(saved, rows), saved.era.stage_unit)
        earlier = EarlierRun(*line.after, Tally()) if line.after else None
        epochs = Epochs(spec, saved.keys.group, earlier)
        sizes = {name: row.sizes for name, row in rows.items()}
        sequential = {name: is_sequential for name, _, _, is_sequential in line.subsets}
        layout = Layout(saved.keys.lanes, saved.keys.group, sizes, saved.order_version, sequential)
        position = saved_position(saved, self._data.mixture, epochs.spec, known)
        return Stream(epochs, layout, position)
