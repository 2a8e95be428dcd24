"""A place in the stream as a frozen value, and the place at which a new run starts."""

from dataclasses import dataclass, field, replace

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import Overrides
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.plan import Layout, Plan
from shardmix.util.arrays import ceil_div


@dataclass(frozen=True)
class StreamState:
    """All that decides the batches from here on. It is the same on every rank, and is what a saved state records."""

    mixture: Mixture
    layout: Layout
    position: Position

    @property
    def epochs(self) -> Epochs:
        return self.mixture.epochs(self.layout.group_size)

    @property
    def step(self) -> int:
        """The steps since the start of the run, as a schedule counts them."""
        return (self.position.batches_before + self.position.next) // self.layout.group_size

    def steps_left(self, world: int) -> int:
        return self.epochs.steps_left(self.position, world)

    def epoch_steps(self, world: int) -> int:
        """The steps of the whole epoch."""
        if self.mixture.spec.stop.endless:
            raise TypeError("a mix with stop: never has no length")
        position = self.position
        if (
            position.change and not position.can_rewind
        ):  # the change may have moved this epoch's end
            return self.epochs.steps_left(replace(position, next=position.start), world)
        return self.epochs.steps_left(
            self.epochs.with_end(replace(position, start=0, next=0), world), world
        )

    def batch_numbers(self, rank: int, world: int) -> range:
        """The global batches that a rank has left in the epoch."""
        first = self.position.next + rank
        return range(first, first + self.steps_left(world) * world, world)

    def plan(self, numbers: range) -> Plan:
        """The plan of the process that reads these global batches."""
        return Plan(self.epochs, self.layout, self.position, numbers)

    def build_draw_tables(self) -> None:
        """Plan one batch, which builds the tables that forked workers then share."""
        numbers = range(self.position.next, self.position.next + 1)
        self.plan(numbers).batches(numbers)

    def advanced(self, batches: int) -> "StreamState":
        """So many global batches later. This runs at every step, and `replace` would take several times as long."""
        at = self.position
        moved = Position(
            at.epoch,
            at.start,
            at.end,
            at.next + batches,
            at.batches_before,
            at.generation,
            at.change,
        )
        return StreamState(self.mixture, self.layout, moved)

    def at_next_batch(self, latest: Mixture, world: int) -> "StreamState":
        """Where the next batch comes from: past a finished epoch, and at an epoch's start in the `latest` mixture."""
        position, layout = self.position, self.layout
        if position.next > position.start:
            if self.steps_left(world):
                return self
            position = self.epochs.next_epoch(position, world)
        if latest.overrides == self.mixture.overrides:
            return StreamState(self.mixture, layout, self.epochs.with_end(position, world))
        position = latest.epochs(layout.group_size).restart_passes(position, world)
        return StreamState(latest, latest.layout(layout.lanes, layout.group_size, layout), position)

    def skipped(self, steps: int, latest: Mixture, world: int) -> "StreamState":
        """So many steps later, across epochs too. One that lands on an epoch's end stays in that epoch."""
        state = self
        while steps > (left := state.steps_left(world)):
            state, steps = state.advanced(left * world).at_next_batch(latest, world), steps - left
        return state.advanced(steps * world)

    def seek_epoch(self, epoch: int, latest: Mixture, world: int) -> "StreamState":
        """The start of an epoch. One that lies behind is reached from the very beginning, in the `latest` mixture."""
        position, layout = self.position, self.layout
        if epoch < position.epoch or (epoch == position.epoch and not position.can_rewind):
            return NewRun(latest, epoch, latest.overrides).state(world, layout=layout)
        if epoch == position.epoch:
            return replace(
                self, position=self.epochs.with_end(replace(position, next=position.start), world)
            )
        return replace(self, position=self.epochs.seek_epoch(epoch, world, position))

    def fits(self, world: int) -> bool:
        """Whether the run can go on with a world size. Batches by length sync the ranks only where that is possible."""
        rules = self.mixture.spec.rules
        if not self.mixture.settings.sync_ranks and not (rules.scales and not rules.stop.each_once):
            return True
        return self.keeps_steps_whole(world)

    def keeps_steps_whole(self, world: int) -> bool:
        """Whether all ranks of a step fall into one group of those that share a draw."""
        return not (self.layout.group_size % world or self.position.next % world)

    def check_world(self, world: int, error: type[Exception], cure: str = "") -> None:
        """Refuse a world size that does not fit. `cure` is a further way out."""
        if self.fits(world):
            return
        feature, group_size = (
            "sync_ranks" if self.mixture.spec.rules.sync_ranks else "scales",
            self.layout.group_size,
        )
        if group_size % world:
            raise error(
                f"{feature} is planned for groups of {group_size} ranks (group_size), and needs a world size that "
                f"divides that, not {world}{cure}"
            )
        raise error(
            f"{feature}: this position is inside a step of {world} ranks. Go on with the world size that saved "
            f"it, and save again when the steps so far times that size are a multiple of {world}{cure}"
        )


def fitting_lanes(settings: Settings, world: int, workers: int) -> tuple[int, int]:
    """The lanes and the group size for so many ranks and workers, unless the settings pin them."""
    lanes, group_size = settings.lanes or world * max(1, workers), settings.group_size or world
    return ceil_div(
        lanes, group_size
    ) * group_size if settings.ranks_share_draws else lanes, group_size


@dataclass(frozen=True)
class NewRun:
    """Where a run begins that has no saved state: the mixture with the latest overrides, and the epoch last named.

    It has no lanes yet, because those depend on the ranks and workers that the run first starts with.
    """

    mixture: Mixture
    epoch: int = 0
    applied: Overrides = field(default_factory=Overrides)  # those that an epoch has last taken up
    applied_since: int = 0  # the first epoch that had them

    @property
    def has_new_overrides(self) -> bool:
        return self.applied != self.mixture.overrides

    def state(self, world: int, workers: int = 0, layout: Layout | None = None) -> StreamState:
        """The start of the epoch on so many ranks and workers, or else with the lanes of an earlier `layout`."""
        mixture, settings = self.mixture, self.mixture.settings
        lanes, group_size = (
            (layout.lanes, layout.group_size) if layout else fitting_lanes(settings, world, workers)
        )
        epochs, origin = mixture.epochs(group_size), None
        since = self.epoch if self.has_new_overrides else self.applied_since
        if 0 < since <= self.epoch:
            origin = epochs.restart_passes(epochs.seek_epoch(since, world), world)
        position = epochs.seek_epoch(self.epoch, world, origin)
        state = StreamState(mixture, mixture.layout(lanes, group_size, layout), position)
        state.check_world(world, ConfigError)
        return state
