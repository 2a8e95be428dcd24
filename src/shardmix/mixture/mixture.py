"""The subsets that are drawn from, after selections and splits, with their shares at every stage."""

from collections.abc import Callable, Mapping
from typing import Any

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.selection import Selection
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.mixture.opening import SubsetOpener
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.plan_rules import plan_rules
from shardmix.mixture.subsets import MixedSubset, subsets_of
from shardmix.plan.diagnostics import diagnose
from shardmix.plan.epochs import Epochs
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec, Rules, draws_in_pass
from shardmix.plan.weights import Weight, is_zero, missing_weights, probabilities, rounded_shares
from shardmix.util.text import printable, suggest


class Mixture:
    """The subsets and shares that some settings and overrides resolve to. It is frozen: other overrides make another.

    `spec` is what the plan needs of it, and has the same `subsets`.
    """

    def __init__(self, opener: SubsetOpener, overrides: Overrides) -> None:
        self.opener, self.overrides = opener, overrides
        self.settings = settings = opener.settings
        self.lacking: dict[
            str, dict[str, int]
        ] = {}  # the samples left out for want of a value, by subset and path
        self._local_damage: list[
            str
        ] = []  # of shards whose samples were counted or selected only up to it
        self._epochs: dict[int, Epochs] = {}

        stages = stage_weights(settings, overrides)
        families = self._open(stages)
        by_name = {subset.name: subset for family in families.values() for subset in family}
        if len(by_name) < sum(map(len, families.values())):
            raise ConfigError(
                "split_by gives a subset the name of another. Rename the one with a / in its name"
            )
        weighted = {
            name: family for name, family in families.items() if _ever_weighted(name, stages)
        }
        shares, self.weights_by_size = zip(
            *(_shares(settings, weighted, weights) for weights in stages)
        )
        names = sorted(
            name
            for name in by_name
            if name in overrides.paused or any(own.get(name) for own in shares)
        )
        first, *later = (rounded_shares([stage.get(name, 0) for name in names]) for stage in shares)
        schedule = [(*time, target) for time, target in zip(overrides.stage_times(settings), later)]
        self.asked = first  # the shares that the first weights ask for
        self.subsets = [by_name[name] for name in names]
        self.catalogs = list(dict.fromkeys(subset.catalog for subset in self.subsets))
        self.changes_samples = _changes_samples(settings, self.subsets)
        self.delivers_bytes = not (
            self.changes_samples or settings.collate
        )  # with the fields just as they are stored
        self.spec = PlanSpec(rules_of(settings, overrides), self.subsets, first, schedule)
        if opener.examine:
            opener.examine(self)

    @classmethod
    def open(
        cls, settings: Settings, examine: Callable[["Mixture"], None] | None = None
    ) -> "Mixture":
        """Find, count and select the data that some settings name. `SubsetOpener` says what `examine` is for."""
        mixture = cls(SubsetOpener(settings, examine), Overrides())
        mixture.opener.configured = mixture.shown_names
        return mixture

    def with_overrides(self, overrides: Overrides) -> "Mixture":
        return self if overrides == self.overrides else Mixture(self.opener, overrides)

    def reads_like(self, other: "Mixture") -> bool:
        """Whether both have the same samples, so that a reader or a worker of one can serve the other."""
        return (
            self.spec.names == other.spec.names
            and self.overrides.samples == other.overrides.samples
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (
            self.opener,
            self.overrides,
        )  # the opener shares its arrays with a spawned worker

    def _open(self, stages: list[dict[str, Weight]]) -> dict[str, list[MixedSubset]]:
        """For each subset of the config that is in use: itself, or the subsets that its `split_by` makes."""
        settings, families = self.settings, {}
        paused = {configured_name(settings, name) for name in self.overrides.paused}
        used = [
            name
            for name in sorted(settings.subsets)
            if name in paused or _ever_weighted(name, stages)
        ]
        of_values = [name for name in stages[-1] if name not in settings.subsets]
        for name, (catalog, selection) in zip(used, self.opener.open(used, self.overrides.samples)):
            if not catalog.starts[-1]:
                raise ConfigError(
                    f"subset {printable(name)!r} has no samples but a positive weight. Give it data or weight 0"
                )
            together = self._shares_reads(catalog, selection, stages)
            families[name] = subsets_of(settings, catalog, selection, together)
            self.lacking[name] = selection.lacking
            joined = [(join.catalog, join.catalog.damaged) for join in catalog.joins]
            for own, damaged in [(catalog, selection.damaged | dict(catalog.damaged)), *joined]:
                self._local_damage += [
                    f"{own.describe_shard(n)}: {damaged[n]}" for n in damaged if own.is_local(n)
                ]
            if (
                name not in self.overrides.samples
            ):  # such a list may leave a weighted value without samples
                weighted = [key for key in of_values if key.startswith(f"{name}/")]
                _check_names(weighted, {subset.name: subset for subset in families[name]})
        return families

    def _shares_reads(
        self, catalog: Catalog, selection: Selection, stages: list[dict[str, Weight]]
    ) -> bool:
        """Whether the values of a split are the buckets of one subset. Each is drawn by its size either way."""
        settings, name = self.settings, catalog.name
        own, sizes = (
            settings.subsets[name],
            [int(each.counts.sum()) for each in selection.by_value.values()],
        )
        named = any(key.startswith(f"{name}/") for key in (*stages[-1], *self.overrides.paused))
        if (
            len(sizes) < 2
            or named
            or settings.batching != "per_subset"
            or settings.pack
            or not settings.shuffle
        ):
            return False
        if settings.drop_last and min(sizes) < (
            own.batch_size or settings.batch_size
        ):  # which the plan refuses
            return False
        if name in self.overrides.together:
            return self.overrides.together[name]
        unweighted = all(weights[other] is None for weights in stages for other in settings.subsets)
        by_size = (own.split_by == "aspect" or unweighted) and not settings.temperature
        same_epochs = (
            settings.stop.rule in ("total", "steps", "never", "once") and not settings.sync_ranks
        )
        return own.share_reads and by_size and same_epochs and catalog.is_buffered

    @property
    def shown_names(self) -> list[str]:
        """The subsets as the user knows them, with each value of a split."""
        return sorted(value.name for subset in self.subsets for value in subset.shown)

    def epochs(self, group_size: int) -> Epochs:
        """The epochs for steps of `group_size` ranks. They are kept, since they hold the draw tables."""
        if group_size not in self._epochs:
            self._epochs[group_size] = Epochs(self.spec, group_size)
        return self._epochs[group_size]

    def layout(self, lanes: int, group_size: int, earlier: Layout | None = None) -> Layout:
        """The layout for some lanes. Subsets keep the access that they had in an `earlier` one."""
        sizes = self.spec.shuffle_sizes(self.settings.shuffle_window, lanes)
        return Layout(lanes, group_size, sizes, earlier.sequential if earlier else {})

    def warnings(self) -> list[str]:
        """What the stop rule will do to this data that the user may not intend."""
        spec = self.spec
        if spec.stop.each_once and self.settings.drop_last:
            return [
                "drop_last drops short batches, so some samples never come. For exact metrics, turn it off."
            ]
        if not spec.stop.down_samples:
            return []
        return diagnose(
            spec.names,
            spec.draws_per_pass,
            spec.schedule[0][1],
            spec.draws_per_batch,
            spec.draw_unit,
        ).warnings

    def refuse_local_damage(self) -> None:
        """For ranks on several machines. Another's copy may be whole, and then it would plan other steps."""
        for damage in self._local_damage:
            raise DataError(
                f"{damage}. Other ranks may have a whole copy and would then take other steps, so on_error: substitute "
                "cannot cover this. Replace the shard or leave it out, or give all ranks the same counts and values: "
                "by `shardmix index` on a whole copy, or by a sizes.json"
            )


def stage_weights(settings: Settings, overrides: Overrides) -> list[dict[str, Weight]]:
    """All weights at the start, and after each stage. Overridden weights take the place of a schedule."""
    first: dict[str, Weight] = {name: subset.weight for name, subset in settings.subsets.items()}
    for name, subset in settings.subsets.items():
        first |= {f"{name}/{value}": weight for value, weight in subset.split_weights.items()}
    stages = [first | dict(overrides.weights)]
    for stage in () if overrides.weights else settings.schedule:
        stages.append(stages[-1] | stage.weights)

    # Mistakes in weights show before any shard is opened.
    splits = tuple(f"{name}/" for name, subset in settings.subsets.items() if subset.split_by)
    _check_names([name for name in stages[-1] if not name.startswith(splits)], settings.subsets)
    for weights in stages:
        probabilities({name: weights[name] for name in settings.subsets})
    return stages


def _ever_weighted(name: str, stages: list[dict[str, Weight]]) -> bool:
    return not all(is_zero(weights[name]) for weights in stages)


def configured_name(settings: Settings, subset: str) -> str | None:
    """The subset of the config that has this name, or whose `split_by` may make one of this name."""
    if subset in settings.subsets:
        return subset
    splits = (
        name
        for name, own in settings.subsets.items()
        if own.split_by and subset.startswith(f"{name}/")
    )
    return max(splits, key=len, default=None)


def _check_names(names: list[str], known: Mapping[str, object]) -> None:
    for name in names:
        if name not in known:
            raise ConfigError(
                f"there is a weight for {printable(name)!r}, but no such subset. {suggest(name, known)}"
            )


def rules_of(settings: Settings, overrides: Overrides) -> Rules:
    """The plan's rules, with the scales that `update_scales` has set."""
    if overrides.bounds and settings.scales:
        settings = settings.model_copy(update={"scales": settings.scales.within(*overrides.bounds)})
    return plan_rules(settings)


def _changes_samples(settings: Settings, subsets: list[MixedSubset]) -> bool:
    """Tell whether the samples of any subset are decoded, transformed or padded."""
    names = {subset.catalog.name for subset in subsets}
    decodes = any(map(settings.decodes_fields, names))
    transforms = any(subset.sample_settings.transform for subset in subsets)
    return decodes or transforms or bool(settings.pad)


def _shares(
    settings: Settings, families: Mapping[str, list[MixedSubset]], weights: Mapping[str, Weight]
) -> tuple[dict[str, float], dict[str, float]]:
    """The config's subsets divide the whole, and then the values of a split divide their subset's share.

    Also returns weights, with a mean of 1, for the subsets that go by their batches only while none has a weight.
    """
    by_size: dict[str, float] = {}

    def batches(subset: MixedSubset) -> int:
        """At least one, so that the plan gets to refuse a subset that drop_last empties."""
        return max(
            1,
            draws_in_pass(
                subset.size, subset.batch_size or settings.batch_size, settings.drop_last
            ),
        )

    def divide(members: Mapping[str, list[MixedSubset]], by_batches: bool) -> dict[str, float]:
        given = {name: weights.get(name) for name in members}
        by_batches = (
            by_batches
            and not settings.temperature
            and all(w is None or is_zero(w) for w in given.values())
        )
        amounts = {
            name: sum(batches(s) if by_batches else s.size for s in own)
            for name, own in members.items()
        }
        if by_batches:
            mean = sum(amounts.values()) / len(amounts)
            by_size.update({name: amounts[name] / mean for name in members if given[name] is None})
        return probabilities(
            given, missing_weights(amounts, 1 if by_batches else settings.temperature)
        )

    shares: dict[str, float] = {}
    unweighted = settings.per_subset and all(weights[name] is None for name in families)
    for name, share in divide(families, settings.per_subset).items():
        split_by = None if families[name][0].name == name else settings.subsets[name].split_by
        if split_by and share:
            with errors_at(f"the values of subset {printable(name)!r}"):
                within = divide(
                    {own.name: [own] for own in families[name]}, unweighted or split_by == "aspect"
                )
            shares |= {value: share * own for value, own in within.items()}
        elif not split_by:
            shares[name] = share
    return shares, by_size
