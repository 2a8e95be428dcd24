"""A place in the stream as a frozen value, and the place at which a new run starts."""

from dataclasses import dataclass, field, replace

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import Overrides
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.plan import Layout, Plan
from shardmix.plan.tally import Tally
from shardmix.util.arrays import Floats, ceil_div


@dataclass(frozen=True)
class StreamState:
    """All that decides the batches from here on.

    It is the same on every rank, and is what a saved state records. In its methods, `world` is the
    world size, and `latest` is the mixture with the overrides that wait for the next epoch.
    """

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

    def step_at(self, time: int) -> int:
        """Return the step of a place in the schedule, which may be given in tokens or samples."""
        return self.epochs.step_at(time, self.position)

    def scheduled_shares(self, step: int) -> Floats:
        """Return the shares that the schedule gives at a step, without regard to caps."""
        schedule = self.mixture.spec.schedule
        return next(shares for time, shares in reversed(schedule) if self.step_at(time) <= step)

    @property
    def has_ended(self) -> bool:
        """Whether the run has given all tokens or samples that its stop asks for."""
        return self.epochs.has_ended(self.position)

    def refuse_if_ended(self) -> None:
        """Refuse a question about the steps ahead, if there are none."""
        if self.has_ended:
            stop = self.mixture.spec.stop
            raise ConfigError(f"the run has no more steps, since it has reached {stop.describe()}")

    def given(self) -> Tally:
        """Return what each subset has given in the whole run, on all ranks."""
        return self.epochs.given_at(self.position)

    def progress(self) -> dict[str, dict[str, float | None]]:
        """Return `given` in the form that `Loader.progress` explains."""
        spec = self.mixture.spec
        has_tokens = spec.row_lengths.any()
        progress = {}
        for name, (samples, tokens, passes) in self.given().listed(spec).items():
            progress[name] = {
                "samples": None if samples is None else round(samples),
                "tokens": round(tokens) if has_tokens and tokens is not None else None,
                "passes": passes,
            }
        return progress

    def steps_left(self, world: int) -> int:
        """Return the number of steps until the end of the epoch."""
        return self.epochs.steps_left(self.position, world)

    def epoch_steps(self, world: int) -> int:
        """Return the number of steps of the whole epoch."""
        if self.mixture.spec.stop.endless:
            raise TypeError("a mix with stop: never has no length")
        position = self.position
        if position.change and not position.can_rewind:  # the change may have moved the epoch's end
            start = replace(position, next=position.start)
        else:
            start = self.epochs.with_end(replace(position, start=0, next=0), world)
        return self.epochs.steps_left(start, world)

    def check_caps(self, world: int) -> None:
        """Refuse an epoch, or the rest of one, for which `max_passes` leaves too little."""
        self.epochs.check_caps(self.position, world)

    def batch_numbers(self, rank: int, world: int) -> range:
        """Return the global batches that a rank has left in the epoch."""
        self.check_caps(world)
        first = self.position.next + rank
        return range(first, first + self.steps_left(world) * world, world)

    def plan(self, numbers: range) -> Plan:
        """Return the plan of the process that reads these global batches."""
        return Plan(self.epochs, self.layout, self.position, numbers)

    def build_draw_tables(self) -> None:
        """Plan one batch, which builds the tables that forked workers then share."""
        numbers = range(self.position.next, self.position.next + 1)
        self.plan(numbers).batches(numbers)

    def advanced(self, batches: int) -> "StreamState":
        """Return the state so many global batches later."""
        at = self.position
        # This runs at every step, and `replace` would take several times as long.
        moved = Position(
            at.epoch,
            at.start,
            at.end,
            at.next + batches,
            at.batches_before,
            at.generation,
            at.change,
            at.given,
        )
        return StreamState(self.mixture, self.layout, moved)

    def at_next_batch(self, latest: Mixture, world: int) -> "StreamState":
        """Return the state that the next batch comes from.

        After a finished epoch that is the start of the next. At the start of any epoch, the
        `latest` mixture takes over. A run that has ended stays where it is.
        """
        position = self.position
        layout = self.layout
        if self.has_ended:  # a whole last step may have led beyond the end
            return replace(self, position=replace(position, end=position.next))
        if position.next > position.start:
            if self.steps_left(world):
                return self
            position = self.epochs.next_epoch(position, world)
        if latest.overrides == self.mixture.overrides:
            return StreamState(self.mixture, layout, self.epochs.with_end(position, world))
        given = latest.inherited(self.epochs.given_at(position), self.mixture.spec.names)
        position = latest.epochs(layout.group_size).restart_passes(position, world, given)
        return StreamState(latest, latest.layout_like(layout), position)

    def skipped(self, steps: int, latest: Mixture, world: int) -> "StreamState":
        """Return the state so many steps later, across epochs too.

        One that lands on an epoch's end stays in that epoch.
        """
        state = self
        state.check_caps(world)
        while steps > (left := state.steps_left(world)):
            state = state.advanced(left * world).at_next_batch(latest, world)
            state.refuse_if_ended()
            state.check_caps(world)
            steps -= left
        return state.advanced(steps * world)

    def seek_epoch(self, epoch: int, latest: Mixture, world: int) -> "StreamState":
        """Return the start of an epoch.

        A start that lies behind is reached from the very beginning, in the `latest` mixture.
        """
        position = self.position
        if epoch > position.epoch:
            return replace(self, position=self.epochs.seek_epoch(epoch, world, position))
        if epoch == position.epoch and position.can_rewind:
            start = replace(position, next=position.start)
            return replace(self, position=self.epochs.with_end(start, world))
        return NewRun(latest, epoch, latest.overrides).state(world, layout=self.layout)

    def fits(self, world: int) -> bool:
        """Return whether the run can go on with a world size.

        Batches by length fit any, since by default they sync the ranks only where that is possible.
        """
        rules = self.mixture.spec.rules
        draws_scales = rules.scales is not None and not rules.stop.each_once
        if self.mixture.settings.sync_ranks or draws_scales:
            return self.keeps_steps_whole(world)
        return True

    def keeps_steps_whole(self, world: int) -> bool:
        """Return whether all ranks of a step fall into one group of those that share a draw."""
        return self.layout.group_size % world == 0 and self.position.next % world == 0

    def check_world(self, world: int, error: type[Exception], cure: str = "") -> None:
        """Raise `error` for a world size that does not fit. `cure` is added to its message."""
        if self.fits(world):
            return
        setting = "sync_ranks" if self.mixture.spec.rules.sync_ranks else "scales"
        group_size = self.layout.group_size
        if group_size % world:
            raise error(
                f"{setting} is planned for groups of {group_size} ranks (group_size), and needs a "
                f"world size that divides that, not {world}{cure}"
            )
        raise error(
            f"{setting}: this position is inside a step of {world} ranks. Go on with the world "
            "size that saved it, and save again when the steps so far times that size are a "
            f"multiple of {world}{cure}"
        )


def fitting_lanes(settings: Settings, world: int, workers: int) -> tuple[int, int]:
    """Return the lanes and the group size of the settings, or else of so many ranks and workers."""
    lanes = settings.lanes or world * max(1, workers)
    group_size = settings.group_size or world
    if settings.ranks_share_draws:
        lanes = ceil_div(lanes, group_size) * group_size
    return lanes, group_size


@dataclass(frozen=True)
class NewRun:
    """Where a run begins that has no saved state.

    It has no lanes yet, because those depend on the ranks and workers that the run starts with.

    Attributes:
        mixture: The mixture with the latest overrides.
        epoch: The epoch that `set_epoch` last named.
        applied: The overrides that were last assigned to an epoch.
        applied_since: The first epoch that had them. All passes restart there.
    """

    mixture: Mixture
    epoch: int = 0
    applied: Overrides = field(default_factory=Overrides)
    applied_since: int = 0

    @property
    def has_new_overrides(self) -> bool:
        return self.applied != self.mixture.overrides

    @property
    def restart_epoch(self) -> int | None:
        """The epoch, after the first and up to `epoch`, in which the overrides began to apply."""
        since = self.epoch if self.has_new_overrides else self.applied_since
        return since if 0 < since <= self.epoch else None

    def state(self, world: int, workers: int = 0, layout: Layout | None = None) -> StreamState:
        """Return the start of the epoch on so many ranks and workers.

        An earlier `layout` gives its lanes and its order instead.
        """
        mixture = self.mixture
        if layout:
            layout = mixture.layout_like(layout)
        else:
            layout = mixture.layout(*fitting_lanes(mixture.settings, world, workers))
        epochs = mixture.epochs(layout.group_size)
        restart = None
        if since := self.restart_epoch:
            start = epochs.seek_epoch(since, world)
            restart = epochs.restart_passes(start, world, epochs.given_at(start))
        position = epochs.seek_epoch(self.epoch, world, restart)
        state = StreamState(mixture, layout, position)
        state.check_world(world, ConfigError)
        return state
