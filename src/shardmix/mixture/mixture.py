"""The subsets that are drawn from, after selections and splits, with their shares at every stage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardmix.catalog.buckets import Buckets
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selection import Group, Selection
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.mixture.overrides import Edits, Size
from shardmix.plan.spec import PlanSpec, SubsetSpec, draws_in_pass
from shardmix.plan.weights import Weight, is_zero, missing_weights, probabilities, rounded_shares
from shardmix.util import urls
from shardmix.util.arrays import Floats
from shardmix.util.text import printable, suggest


@dataclass(frozen=True, eq=False)
class Part:
    """A subset as the user sees it in a batch: one of the config's, or one value of its `split_by`."""

    name: str
    catalog: Catalog
    group: Group
    resize: Size | None


@dataclass(frozen=True)
class Blend:
    settings: Settings
    parts: list[Part]  # in the recipe's order
    spec: PlanSpec
    asked: Floats  # the shares that the first weights ask for
    lacking: dict[str, dict[str, int]]
    private_counts: list[str]  # the damage of local shards whose samples were counted or selected only up to it

    def refuse_private_counts(self) -> None:
        """For ranks on several machines. Another's copy may be whole, and then it would plan other steps."""
        for damage in self.private_counts:
            raise DataError(
                f"{damage}. Other ranks may have a whole copy and would then take other steps, so on_error: substitute "
                "cannot cover this. Replace the shard or leave it out, or give all ranks the same counts and values: "
                "by `shardmix index` on a whole copy, or by a sizes.json"
            )


def _stage_weights(settings: Settings, edits: Edits) -> list[dict[str, Weight]]:
    """All weights at the start, and after each stage. `set_weights` takes the place of a schedule."""
    first: dict[str, Weight] = {name: subset.weight for name, subset in settings.subsets.items()}
    for name, subset in settings.subsets.items():
        first |= {f"{name}/{value}": weight for value, weight in subset.split_weights.items()}
    stages = [first | dict(edits.weights)]
    for stage in () if edits.weights else settings.schedule:
        stages.append(stages[-1] | stage.weights)
    return stages


def make_blend(
    settings: Settings, edits: Edits, open_subsets: Callable[[list[str]], list[tuple[Catalog, Selection]]]
) -> Blend:
    stages = _stage_weights(settings, edits)
    splits = tuple(f"{name}/" for name, subset in settings.subsets.items() if subset.split_by)
    of_values = [name for name in stages[-1] if name not in settings.subsets]
    _check_names([name for name in of_values if not name.startswith(splits)], settings.subsets)
    for weights in stages:  # mistakes in weights show before any shard is opened
        probabilities({name: weights[name] for name in settings.subsets})

    families: dict[str, list[Part]] = {}
    lacking, private_counts = {}, []
    used = [name for name in sorted(settings.subsets) if not all(is_zero(weights[name]) for weights in stages)]
    for name, (catalog, selection) in zip(used, open_subsets(used)):
        if not catalog.starts[-1]:
            raise ConfigError(
                f"subset {printable(name)!r} has no samples but a positive weight. Give it data or weight 0"
            )
        families[name] = [_part(settings, catalog, value, group) for value, group in selection.groups.items()]
        lacking[name] = selection.lacking
        for shard, damage in (selection.damaged | dict(catalog.damaged)).items():
            if urls.is_local(catalog.url(shard)):
                private_counts.append(f"{catalog.place(shard)}: {damage}")
        own = [key for key in of_values if key.startswith(f"{name}/")]
        if name not in edits.chosen:  # a list from update_indices may leave a weighted value without samples
            _check_names(own, {part.name: part for part in families[name]})

    parts = {part.name: part for family in families.values() for part in family}
    if len(parts) < sum(map(len, families.values())):
        raise ConfigError("split_by gives a subset the name of another. Rename the one with a / in its name")
    subsets = {name: _pool(settings, part) for name, part in parts.items()}
    shares = [_shares(settings, families, subsets, weights) for weights in stages]
    names = sorted(name for name in parts if any(stage.get(name) for stage in shares))
    first, *later = (rounded_shares([stage.get(name, 0) for name in names]) for stage in shares)
    if edits.bounds and settings.scales:
        settings = settings.model_copy(update={"scales": settings.scales.within(*edits.bounds)})
    schedule = [(stage.step, stage.ramp, target) for stage, target in zip(settings.schedule, later)]
    spec = PlanSpec(settings, [subsets[name] for name in names], first, schedule)
    return Blend(settings, [parts[name] for name in names], spec, first, lacking, private_counts)


def _check_names(names: list[str], known: Mapping[str, object]) -> None:
    for name in names:
        if name not in known:
            raise ConfigError(f"there is a weight for {printable(name)!r}, but no such subset. {suggest(name, known)}")


def _part(settings: Settings, catalog: Catalog, value: str | None, group: Group) -> Part:
    subset, resize = settings.subsets[catalog.name], settings.for_samples_of(catalog.name).resize
    if value and resize and subset.split_by == "aspect":
        resize = Buckets(subset.aspect).size(value, resize)
    return Part(catalog.name if value is None else f"{catalog.name}/{value}", catalog, group, resize)


def _pool(settings: Settings, part: Part) -> SubsetSpec:
    catalog = part.catalog
    batch_size = settings.subsets[catalog.name].batch_size
    return SubsetSpec(part.name, part.group.counts, batch_size, catalog.sequential, catalog.sample_bytes)


def _shares(
    settings: Settings,
    families: Mapping[str, list[Part]],
    subsets: Mapping[str, SubsetSpec],
    weights: Mapping[str, Weight],
) -> dict[str, float]:
    """The config's subsets divide the whole, and then the values of a split divide their subset's share."""
    sizes = {name: pool.size for name, pool in subsets.items()}
    batches = {  # at least one, so that the recipe gets to refuse a subset that drop_last empties
        name: max(1, draws_in_pass(pool.size, pool.batch_size or settings.batch_size, settings.drop_last))
        for name, pool in subsets.items()
    }

    def divide(members: Mapping[str, list[str]], by_batches: bool) -> dict[str, float]:
        given = {name: weights.get(name) for name in members}
        by_batches = by_batches and not settings.temperature and all(w is None or is_zero(w) for w in given.values())
        amounts = {name: sum((batches if by_batches else sizes)[part] for part in own) for name, own in members.items()}
        return probabilities(given, missing_weights(amounts, 1 if by_batches else settings.temperature))

    shares: dict[str, float] = {}
    top = divide({name: [part.name for part in family] for name, family in families.items()}, settings.per_subset)
    unweighted = settings.per_subset and all(weights[name] is None for name in families)
    for name, share in top.items():
        split_by = settings.subsets[name].split_by
        if split_by and share:
            with errors_at(f"the values of subset {printable(name)!r}"):
                within = divide({part.name: [part.name] for part in families[name]}, unweighted or split_by == "aspect")
            shares |= {part: share * own for part, own in within.items()}
        elif not split_by:
            shares[name] = share
    return shares
