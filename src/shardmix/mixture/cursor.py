"""A mix without torch: its data, its edits, and the runs through its epochs."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.catalog.counting import open_catalog
from shardmix.catalog.finder import ManifestCache
from shardmix.catalog.selection import Chosen, Selection, select
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.mixture.mixture import Blend, make_blend
from shardmix.mixture.overrides import Edits
from shardmix.plan.diagnostics import diagnose
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.plan import Layout, Plan
from shardmix.storage.base import Monitor
from shardmix.storage.store import Storage
from shardmix.util.arrays import ceil_div
from shardmix.util.shared_memory import Frozen, starting_a_process
from shardmix.util.threads import ThreadPool, in_order

_KEPT = 2  # blends and selections: the one in use, and the one for the next epoch


@dataclass(frozen=True)
class Run:
    """With the settings and the data, all that decides the batches from here on."""

    edits: Edits
    layout: Layout
    position: Position

    def moved(self, batches: int) -> "Run":
        at = self.position
        return Run(
            self.edits,
            self.layout,
            Position(at.epoch, at.start, at.end, at.next + batches, at.batches_before, at.generation),
        )


class Mix:
    """`edits` are the user's latest. A run takes them up at the start of an epoch."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.edits = settings, Edits()
        self._catalogs: dict[str, Catalog] = {}
        self._selections: dict[str, list[tuple[Chosen | None, Selection]]] = {}
        self.traffic: Counter[str] = Counter()  # of opening the subsets
        self._forget()
        self.blend()

    def _forget(self) -> None:
        self._blends: list[tuple[Edits, Blend, dict[int, Epochs]]] = []
        self._frozen: Frozen | None = None

    def __getstate__(self) -> tuple[Any, ...]:
        data: Any = self._catalogs, self._selections
        if starting_a_process():
            data = self._frozen = self._frozen or Frozen(data)
        return self.settings, self.edits, self.traffic, data

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.settings, self.edits, self.traffic, data = state
        self._catalogs, self._selections = data.thaw() if isinstance(data, Frozen) else data
        self._forget()

    def _open_subsets(self, names: list[str], edits: Edits) -> list[tuple[Catalog, Selection]]:
        manifests, monitor = ManifestCache(), Monitor()
        requests = ThreadPool(self.settings.network.concurrency)

        def open_subset(name: str) -> tuple[Catalog, Selection]:
            storage = Storage(self.settings.subsets[name].storage_options, self.settings, monitor, requests)
            return self._open(name, edits.chosen.get(name), storage, manifests)

        try:
            if all(name in self._catalogs for name in names):  # as in every worker, which then starts no threads
                return list(map(open_subset, names))
            return list(in_order(open_subset, names, SUBSETS_AT_ONCE, "Opening subsets" if len(names) > 1 else None))
        finally:
            monitor.stopped.set()  # after an error or Ctrl-C, the other subsets give up
            requests.shutdown()
            self.traffic.update(monitor.take())

    def _open(
        self, name: str, chosen: Chosen | None, storage: Storage, manifests: ManifestCache
    ) -> tuple[Catalog, Selection]:
        subset, tolerant = self.settings.subsets[name], self.settings.on_error == "substitute"
        if name not in self._catalogs:
            self._catalogs[name] = open_catalog(name, subset, storage, manifests, tolerant)
        catalog, known = self._catalogs[name], self._selections.setdefault(name, [])
        selection = next((selection for earlier, selection in known if earlier == chosen), None)
        if selection is None:
            selection = select(catalog, subset, chosen, storage, tolerant)
            known[:] = [(chosen, selection), *known][:_KEPT]
            self._frozen = None
        return catalog, selection

    def _entry(self, edits: Edits) -> tuple[Edits, Blend, dict[int, Epochs]]:
        entry = next((entry for entry in self._blends if entry[0] is edits or entry[0] == edits), None)
        entry = entry or (
            edits,
            make_blend(self.settings, edits, lambda names: self._open_subsets(names, edits)),
            {},
        )
        self._blends = [entry, *(other for other in self._blends if other is not entry)][:_KEPT]
        return entry

    def blend(self, edits: Edits | None = None) -> Blend:
        return self._entry(edits or self.edits)[1]

    def epochs(self, edits: Edits, group_size: int) -> Epochs:
        _, blend, known = self._entry(edits)
        return known.get(group_size) or known.setdefault(group_size, Epochs(blend.spec, group_size))

    def warnings(self) -> list[str]:
        spec = self.blend().spec
        if spec.stop.rule == "once" and self.settings.drop_last:
            return ["drop_last drops short batches, so some samples never come. For exact metrics, turn it off."]
        if spec.stop.rule != "down":
            return []
        unit = "batches" if self.settings.per_subset else "samples"
        return diagnose(spec.names, spec.draws_per_pass, spec.schedule[0][1], spec.draws_per_batch, unit).warnings

    def edit(self, edits: Edits, world: int) -> None:
        """Edits are tried before they are kept, so that a mistake shows at the call and changes nothing."""
        self.epochs(edits, self.settings.group_size or world).first(world)
        self.edits = edits

    def layout(self, edits: Edits, lanes: int, group_size: int, earlier: Layout | None = None) -> Layout:
        """The layout for some edits. Subsets keep the access that they had in an `earlier` one."""
        sizes = self.blend(edits).spec.shuffle_sizes(self.settings.shuffle_window, lanes)
        return Layout(lanes, group_size, sizes, earlier.sequential if earlier else {})

    def start(self, epoch: int, world: int, workers: int, since: int = 0, layout: Layout | None = None) -> Run:
        """The start of an epoch, with the edits in force from epoch `since` on. A `layout` keeps its lanes."""
        settings = self.settings
        group_size = layout.group_size if layout else settings.group_size or world
        lanes = layout.lanes if layout else settings.lanes or world * max(1, workers)
        if settings.sync_ranks:
            lanes = ceil_div(lanes, group_size) * group_size
        epochs = self.epochs(self.edits, group_size)
        origin = epochs.restart_passes(epochs.seek_epoch(since, world), world) if 0 < since <= epoch else None
        run = Run(
            self.edits, self.layout(self.edits, lanes, group_size, layout), epochs.seek_epoch(epoch, world, origin)
        )
        self.check_world(run, world, ConfigError)
        return run

    def check_world(self, run: Run, world: int, error: type[Exception]) -> None:
        """Where all ranks share a step's draw, a step must lie within one planned group."""
        if not self.settings.sync_ranks and not (self.settings.scales and self.settings.stop.rule != "once"):
            return
        feature, group_size = "sync_ranks" if self.settings.sync_ranks else "scales", run.layout.group_size
        if group_size % world:
            raise error(f"{feature} is planned for groups of {group_size} ranks (group_size), and needs a world size that "
                        f"divides that, not {world}")  # fmt: skip
        if run.position.next % world:
            raise error(f"{feature}: this position is inside a step of {world} ranks. Go on with the world size that "
                        "saved it, and save again when the steps so far times that size are a "
                        f"multiple of {world}")  # fmt: skip

    def steps_left(self, run: Run, world: int) -> int:
        return self.epochs(run.edits, run.layout.group_size).steps_left(run.position, world)

    def epoch_steps(self, run: Run, world: int) -> int:
        """The steps of the whole epoch that a run is in."""
        if self.settings.stop.rule == "never":
            raise TypeError("a mix with stop: never has no length")
        epochs = self.epochs(run.edits, run.layout.group_size)
        return epochs.steps_left(epochs.with_end(replace(run.position, start=0, next=0), world), world)

    def settled(self, run: Run, world: int) -> Run:
        """The run as it goes on: past a finished epoch, and at an epoch's start with the latest edits."""
        epochs, position = self.epochs(run.edits, run.layout.group_size), run.position
        if position.next > position.start:
            if epochs.steps_left(position, world):
                return run
            position = epochs.next_epoch(position, world)
        if run.edits == self.edits:
            return Run(run.edits, run.layout, epochs.with_end(position, world))
        layout = self.layout(self.edits, run.layout.lanes, run.layout.group_size, run.layout)
        return Run(self.edits, layout, self.epochs(self.edits, layout.group_size).restart_passes(position, world))

    def sought(self, run: Run, epoch: int, world: int) -> Run:
        """The start of `epoch`, going on from a run where that is possible."""
        position, epochs = run.position, self.epochs(run.edits, run.layout.group_size)
        if epoch < position.epoch or (epoch == position.epoch and position.start < 0):
            return self.start(epoch, world, 0, layout=run.layout)
        if epoch == position.epoch:
            return replace(run, position=epochs.with_end(replace(position, next=position.start), world))
        return replace(run, position=epochs.seek_epoch(epoch, world, position))

    def numbers(self, run: Run, rank: int, world: int) -> range:
        """The global batches that a rank has left in the run's epoch."""
        first = run.position.next + rank
        return range(first, first + self.steps_left(run, world) * world, world)

    def plan(self, run: Run, numbers: range) -> Plan:
        return Plan(self.epochs(run.edits, run.layout.group_size), run.layout, run.position, numbers)

    def prepare_for_workers(self, run: Run) -> None:
        """Plan one batch, which builds the tables that forked workers then share."""
        self.plan(run, range(1)).batches(range(1))
