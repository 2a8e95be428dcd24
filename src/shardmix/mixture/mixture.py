"""The subsets that are drawn from, after selections and splits, and their shares at each stage."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.selection import Division, Selection
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.catalog.value_functions import SourceOfSamples
from shardmix.config.order import OrderSettings
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.mixture.items.building import OpenedSubset
from shardmix.mixture.opening import SubsetOpener
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.plan_rules import plan_rules
from shardmix.mixture.shares import (
    SubsetGroups,
    check_weight_names,
    is_ever_weighted,
    shares_of,
    stage_weights,
)
from shardmix.mixture.sizing import shuffle_sizes
from shardmix.mixture.subsets import MixedSubset, shown_name, subsets_of
from shardmix.plan.diagnostics import diagnose
from shardmix.plan.epochs import EarlierRun, Epochs
from shardmix.plan.plan import Layout
from shardmix.plan.shuffle import ORDER_VERSION
from shardmix.plan.spec import PlanSpec, Rules
from shardmix.plan.tally import Tally
from shardmix.plan.weights import Weight, rounded_shares
from shardmix.util.text import printable

# These stop rules end an epoch at the same step, whether or not the values of a split are apart.
_RULES_FOR_SHARED_READS = ("total", "steps", "never", "once")


class Mixture:
    """The subsets and shares that some settings and overrides resolve to.

    It never changes. Other overrides make another `Mixture`.

    Attributes:
        subsets: The subsets that are drawn from or paused, sorted by name.
        catalogs: Their catalogs, each once.
        entry: What one entry of a batch is.
        spec: What the plan needs of the mixture. It has the same `subsets`.
        asked: The shares that the first weights ask for.
        weights_by_size: For each stage, the `weights_by_size` of its `Shares`.
        lacking: The numbers of samples that were left out for want of a value, by subset and path.
        divisions: How `holdout` divides the samples of each catalog, if the mix has one.
        changes_samples: Whether any sample is decoded, transformed or padded.
        delivers_bytes: Whether batches hold the fields just as they are stored.
    """

    def __init__(self, opener: SubsetOpener, overrides: Overrides) -> None:
        self.opener = opener
        self.overrides = overrides
        self.settings = opener.settings
        self.lacking: dict[str, dict[str, int]] = {}
        self.divisions: dict[Catalog, Division] = {}
        # One message for each local shard that was counted or selected only up to a corrupt place.
        self._corrupt_local_shards: list[str] = []
        self._epochs: dict[int, Epochs] = {}

        stages = stage_weights(self.settings, overrides)
        groups = self._open(stages)
        settings = self.settings
        by_name = _subsets_by_name(groups)
        weighted = {name: group for name, group in groups.items() if is_ever_weighted(name, stages)}
        by_stage = [shares_of(settings, weighted, weights) for weights in stages]
        drawn = {name for stage in by_stage for name, share in stage.shares.items() if share}
        names = sorted(name for name in by_name if name in drawn or name in overrides.paused)
        first, *later = (
            rounded_shares([stage.shares.get(name, 0) for name in names]) for stage in by_stage
        )
        schedule = [(*time, target) for time, target in zip(overrides.stage_times(settings), later)]

        self.subsets = [by_name[name] for name in names]
        self.catalogs = list(dict.fromkeys(subset.catalog for subset in self.subsets))
        self.entry = self.subsets[0].items.entry
        rules = rules_of(settings, overrides)
        self.spec = PlanSpec(rules, self.subsets, first, schedule, settings.stage_unit)
        self._refuse_uncounted_samples()
        self.asked = first
        self.weights_by_size = [stage.weights_by_size for stage in by_stage]
        self.changes_samples = _changes_samples(settings, self.subsets)
        self.delivers_bytes = not (self.changes_samples or settings.collate)
        if opener.examine:
            opener.examine(self)

    @classmethod
    def open(
        cls,
        settings: Settings,
        examine: Callable[["Mixture"], None] | None = None,
        samples: SourceOfSamples | None = None,
        parent: SubsetOpener | None = None,
    ) -> "Mixture":
        """Find, count and select the data of some settings. `SubsetOpener` explains the rest."""
        mixture = cls(SubsetOpener(settings, examine, samples, parent), Overrides())
        mixture.opener.configured = mixture.shown_names
        return mixture

    def with_overrides(self, overrides: Overrides) -> "Mixture":
        """Return the mixture of the same settings with these overrides."""
        return self if overrides == self.overrides else Mixture(self.opener, overrides)

    def tokenizer_of(self, subset: MixedSubset) -> Tokenizer | None:
        """Return what gives a subset's token ids, or None if no tokens are packed."""
        return self.opener.tokenizers.of(self.settings, subset.catalog.name)

    def reads_like(self, other: "Mixture") -> bool:
        """Return whether both have the same samples, so that one's workers can serve the other."""
        has_same_subsets = self.spec.names == other.spec.names
        return has_same_subsets and self.overrides.samples == other.overrides.samples

    def __reduce__(self) -> tuple[Any, ...]:
        # It is rebuilt from the opener, which shares its arrays with a spawned worker.
        return Mixture, (self.opener, self.overrides)

    def _open(self, stages: list[dict[str, Weight]]) -> SubsetGroups:
        """Open each subset of the config that is paused, or has a weight in any stage."""
        settings = self.settings
        paused = {configured_name(settings, name) for name in self.overrides.paused}
        used = [
            name
            for name in sorted(settings.subsets)
            if name in paused or is_ever_weighted(name, stages)
        ]
        weighted_values = [name for name in stages[-1] if name not in settings.subsets]
        all_opened = self.opener.open(used, self.overrides.samples)
        self.settings = settings = self.opener.settings  # with what opening has found out
        groups = {}
        for name, opened in zip(used, all_opened):
            if not opened.catalog.starts[-1]:
                raise ConfigError(
                    f"subset {printable(name)!r} has no samples but a positive weight. Give it "
                    "data or weight 0"
                )
            together = self._shares_reads(opened, stages)
            groups[name] = subsets_of(settings, opened, together)
            self.lacking[name] = opened.selection.lacking
            self._corrupt_local_shards += _corrupt_local_shards(opened.catalog, opened.selection)
            if division := opened.selection.division:
                self.divisions[division.catalog] = division
            # A list of `update_indices` or a hold-out may leave a weighted value without samples.
            if name not in self.overrides.samples and not settings.is_held_out:
                values = [value for value in weighted_values if value.startswith(f"{name}/")]
                check_weight_names(values, {subset.name: subset for subset in groups[name]})
        return groups

    def _refuse_uncounted_samples(self) -> None:
        """Refuse to go by samples where the plan knows only a subset's batches."""
        if "samples" not in (self.spec.stop.name, self.spec.stage_unit):
            return
        for subset in self.subsets:
            if not subset.items.are_samples:
                raise ConfigError(
                    f"the values of subset {printable(subset.name)!r} share their reads, so their "
                    "samples are not counted exactly. Start the run with share_reads: false on "
                    "it, or write stop and schedule in steps"
                )

    def _shares_reads(self, opened: OpenedSubset, stages: list[dict[str, Weight]]) -> bool:
        """Return whether the values of a split become the buckets of one subset.

        They do only where each would be drawn by its size either way.
        """
        settings = self.settings
        name = opened.catalog.name
        subset = settings.subsets[name]
        if not opened.can_join_values or not settings.per_subset or not settings.shuffle:
            return False
        if any(key.startswith(f"{name}/") for key in (*stages[-1], *self.overrides.paused)):
            return False  # a value has its own weight, or is paused
        sizes = [int(items.shape.counts.sum()) for items in opened.items.values()]
        if settings.drop_last and min(sizes) < (subset.batch_size or settings.batch_size):
            return False  # so that the plan gets to refuse that value
        if name in self.overrides.together:
            return self.overrides.together[name]
        unweighted = all(weights[other] is None for weights in stages for other in settings.subsets)
        by_size = (subset.split_by == "aspect" or unweighted) and not settings.temperature
        same_epochs = settings.stop.rule in _RULES_FOR_SHARED_READS and not settings.sync_ranks
        return subset.share_reads and by_size and same_epochs and opened.catalog.needs_long_reads

    @property
    def drawn_names(self) -> set[str]:
        """The subsets that have a share of the draws at any stage, and so are not paused."""
        return {name for name, share in zip(self.spec.names, self.spec.largest_shares) if share}

    @property
    def shown_names(self) -> list[str]:
        """The subsets as the user knows them, with each value of a split."""
        return sorted(value.name for subset in self.subsets for value in subset.shown)

    @functools.cached_property
    def held_out(self) -> dict[str, int]:
        """The number of samples that `holdout` takes from each subset, as the user knows them."""
        return {
            shown_name(catalog.name, value): count
            for catalog, division in self.divisions.items()
            for value, count in division.held_counts.items()
        }

    def epochs(self, group_size: int) -> Epochs:
        """Return the epochs for steps of so many ranks. They are cached, with their draw tables."""
        if group_size not in self._epochs:
            self._epochs[group_size] = Epochs(self.spec, group_size, self._earlier_run())
        return self._epochs[group_size]

    def _earlier_run(self) -> EarlierRun | None:
        """Return the run that `after` goes on from, if there is one."""
        if self.opener.after is None:
            return None
        run = self.opener.after.run.as_earlier_run()
        return run._replace(
            given=self.inherited(run.given, run.given.names),
            unfinished=self.inherited(run.unfinished, run.given.names),
        )

    def layout(self, lanes: int, group_size: int, version: int = ORDER_VERSION) -> Layout:
        """Return the layout for some lanes, in an order of this version."""
        window = self.settings.shuffle_window
        sizes = shuffle_sizes(self.spec, self.subsets, window, lanes, version)
        sequential = {}
        if version == 2:  # which gave small local shards with counts only the access seek
            small = [subset for subset in self.subsets if subset.catalog.is_indexed_on_the_way]
            sequential = {subset.name: False for subset in small}
        return Layout(lanes, group_size, sizes, version, sequential)

    def layout_like(self, earlier: Layout) -> Layout:
        """Return the layout in which a run goes on: with its order, its access and its lanes."""
        layout = self.layout(earlier.lanes, earlier.group_size, earlier.version)
        return replace(layout, sequential={**layout.sequential, **earlier.sequential})

    def inherited(self, given: Tally, earlier_names: Collection[str]) -> Tally:
        """Return the tally with which this mixture takes over from one that had other subsets.

        A subset may have been split since, or its values may have begun or ceased to share their
        reads. A capped subset then takes over the passes that its samples had under another name.
        """
        known = set(earlier_names)
        new = [subset for subset in self.subsets if subset.max_passes and subset.name not in known]
        if not new:
            return given
        numbers = given.listed(self.spec)
        for subset in new:
            names = {subset.name, subset.catalog.name}
            if subset.name == subset.catalog.name:
                values = {name for name in known if name.startswith(f"{subset.name}/")}
                names |= values - self.settings.subsets.keys()
            passes = [numbers[name].passes for name in names & numbers.keys()]
            most = None if None in passes else max(filter(None, passes), default=0)
            numbers[subset.name] = numbers[subset.name]._replace(passes=most)
        return Tally.of(numbers)

    def warnings(self) -> list[str]:
        """Return what the stop rule will do to this data that the user may not intend."""
        spec = self.spec
        if spec.stop.each_once and self.settings.drop_last:
            return [
                "drop_last drops short batches, so some samples never come. For exact metrics, "
                "turn it off."
            ]
        if not spec.stop.down_samples:
            return []
        _, shares = spec.schedule[0]
        if (spec.max_passes[shares > 0] <= 1).any():  # such a subset leaves, and ends no epoch
            return []
        diagnosis = diagnose(
            spec.names, spec.draws_per_pass, shares, spec.draws_per_batch, spec.draw_unit
        )
        return diagnosis.warnings

    def refuse_corrupt_local_shards(self) -> None:
        """Refuse a local shard that was only partly counted, for ranks on several machines.

        Another machine's copy may be whole, and then its ranks would plan other steps.
        """
        if self._corrupt_local_shards:
            raise DataError(
                f"{self._corrupt_local_shards[0]}. Other ranks may have a whole copy and would "
                "then take other steps, so on_error: substitute cannot cover this. Replace the "
                "shard or leave it out, or give all ranks the same counts and values: by "
                "`shardmix index` on a whole copy, or by a sizes.json"
            )


def _subsets_by_name(groups: SubsetGroups) -> dict[str, MixedSubset]:
    by_name: dict[str, MixedSubset] = {}
    for subset in itertools.chain.from_iterable(groups.values()):
        if subset.name in by_name:
            raise ConfigError(
                f"split_by gives a subset the name of another, {printable(subset.name)!r}. Rename "
                "the one with a / in its name"
            )
        by_name[subset.name] = subset
    return by_name


def _corrupt_local_shards(catalog: Catalog, selection: Selection) -> Iterator[str]:
    """Yield a message for each corrupt local shard of a subset and of its joins."""
    errors_by_catalog = [(catalog, selection.damaged | dict(catalog.damaged))]
    errors_by_catalog += [(join.catalog, dict(join.catalog.damaged)) for join in catalog.joins]
    for shards, errors in errors_by_catalog:
        for shard, error in errors.items():
            if shards.is_local(shard):
                yield f"{shards.describe_shard(shard)}: {error}"


def configured_name(settings: Settings, subset: str) -> str | None:
    """Return the subset of the config that has this name, or whose `split_by` may make it."""
    if subset in settings.subsets:
        return subset
    splits = (name for name, configured in settings.subsets.items() if configured.split_by)
    return max((name for name in splits if subset.startswith(f"{name}/")), key=len, default=None)


def rules_of(settings: OrderSettings, overrides: Overrides) -> Rules:
    """Return the plan's rules, with the scales that `update_scales` has set."""
    if overrides.bounds and settings.scales:
        settings = settings.model_copy(update={"scales": settings.scales.within(*overrides.bounds)})
    return plan_rules(settings)


def _changes_samples(settings: Settings, subsets: list[MixedSubset]) -> bool:
    """Tell whether the samples of any subset are decoded, transformed or padded."""
    names = {subset.catalog.name for subset in subsets}
    decodes = any(map(settings.decodes_fields, names))
    transforms = any(subset.sample_settings.transform for subset in subsets)
    return decodes or transforms or bool(settings.pad)
