"""`BatchAggregatorDict`, which collects many named quantities, overall and by subset."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final, Self

import numpy as np

from shardmix.config.model import checked
from shardmix.config.values import Real
from shardmix.errors import ConfigError
from shardmix.metrics.aggregator import BatchAggregator, Mode, as_array, gather_from_ranks
from shardmix.util.arrays import Bools
from shardmix.util.text import first_few, suggest

_ALL: Final = "ALL"
# The prefixes that count as each stage's. A name that has none of them gets the first.
_STAGE_PREFIXES = {
    **dict.fromkeys(("train", "training", "fit"), ("",)),
    **dict.fromkeys(("val", "valid", "validate", "validation"), ("val_", "valid_")),
    **dict.fromkeys(("test", "testing"), ("test_",)),
    **dict.fromkeys(("pred", "predict", "prediction"), ("pred_", "predict_")),
}


class BatchAggregatorDict(Mapping[str, BatchAggregator]):
    """Maps names to `BatchAggregator` objects, and keeps their results by subset as well.

    If a name is in several arguments, the last of these wins: `metrics`, `outputs`, `aggregators`,
    `exclude`.

    Args:
        metrics: The names whose values are averaged. ``ALL`` makes such an aggregator for any other
            name when it is first used. That is the default, unless `outputs` is ``ALL``.
        outputs: The names whose values are concatenated, or ``ALL``.
        aggregators: Aggregators of your own, by name.
        exclude: The names that get no aggregator.
        stage: ``"val"``, ``"test"`` or ``"predict"`` puts ``val_``, ``test_`` or ``pred_`` before
            all the names above. Names that you add or look up are taken as they are.

    Example:
        >>> results = BatchAggregatorDict(outputs=["logits"])
        >>> for batch in loader:
        ...     results.add({"loss": loss_per_sample, "logits": logits}, batch)
        >>> results.across_ranks().by_subset()["web"]["loss"]
    """

    ALL: Final = _ALL

    def __init__(
        self,
        metrics: Iterable[str] | str | None = None,
        outputs: Iterable[str] | str = (),
        aggregators: Mapping[str, BatchAggregator] | None = None,
        exclude: Iterable[str] | str = (),
        stage: str = "train",
    ) -> None:
        prefixes = _prefixes_of(stage)
        self._default_mode = _default_mode(metrics, outputs)
        self._excluded = set(_prefixed_names(exclude, prefixes))

        aggregators = aggregators or {}
        custom = dict(zip(_prefixed_names(aggregators, prefixes), aggregators.values()))
        invalid = [name for name in custom if not isinstance(custom[name], BatchAggregator)]
        if invalid:
            raise ConfigError(
                "aggregators must be BatchAggregator objects, "
                f"and these are not: {first_few(invalid)}"
            )

        self._overall: dict[str, BatchAggregator] = {}
        for name in _prefixed_names(metrics, prefixes):
            self._overall[name] = BatchAggregator(Mode.AVERAGE)
        for name in _prefixed_names(outputs, prefixes):
            self._overall[name] = BatchAggregator(Mode.CONCAT)
        self._overall.update(custom)
        for name in self._excluded:
            self._overall.pop(name, None)
        self._per_subset: dict[str, dict[str, BatchAggregator]] = {}

    def __getitem__(self, name: str) -> BatchAggregator:
        """Return a name's aggregator over all subsets. Under ``ALL``, a missing one is created."""
        if name not in self._overall and name not in self._excluded and self._default_mode:
            self._overall[name] = BatchAggregator(self._default_mode)
        return self._overall[name]

    def __contains__(self, name: object) -> bool:
        return name in self._overall

    def __iter__(self) -> Iterator[str]:
        return iter(self._overall)

    def __len__(self) -> int:
        return len(self._overall)

    def add(
        self, values: Mapping[str, Any], batch: Mapping[str, Any] | None = None, weight: float = 1
    ) -> None:
        """Add one batch's values, grouped by subset and without the padding rows.

        Args:
            values: A value for each name, with one entry for each row. A single number is taken as
                the mean of all rows, or under ``SUM`` as their sum. Names that have no aggregator
                are ignored.
            batch: The batch, whose ``__subset__`` and ``__pad__`` describe the rows. By default
                those two are taken from `values`.
            weight: How many times each element counts in averages.
        """
        if batch is None:
            batch = values
        if not isinstance(values, Mapping) or not isinstance(batch, Mapping):
            raise ConfigError("add takes a dict of values, and a batch that is a dict")
        row_masks = _row_masks(batch.get("__subset__"), batch.get("__pad__"))

        # All values are split first, so that one of the wrong length leaves the results unchanged.
        additions = []
        for name, value in values.items():
            # ALL does not cover the batch's own fields, such as __key__.
            overall = self._overall.get(name) if name.startswith("__") else self.get(name)
            if overall is None:
                continue
            array = as_array(value)
            for subset, mask in row_masks.items():
                rows, repeats = _select_rows(name, array, mask, overall.row_axis)
                additions.append((name, subset, rows, repeats))

        for name, subset, rows, repeats in additions:
            aggregator = self._aggregator(name, subset)
            if aggregator.mode is Mode.AVERAGE:
                aggregator.add(rows, checked(Real, weight, "weight") * repeats)
            else:
                aggregator.add(rows)

    def results(self) -> dict[str, Any]:
        """Return each name's result over all subsets."""
        return _results_of(self._overall)

    def by_subset(self) -> dict[str, dict[str, Any]]:
        """Return each subset's results, as ``{subset: {name: result}}``."""
        subsets = sorted(self._per_subset)
        return {subset: _results_of(self._per_subset[subset]) for subset in subsets}

    def reset(self) -> None:
        """Forget all that was added."""
        for aggregator in self._overall.values():
            aggregator.reset()
        self._per_subset = {}

    def merge(self, other: Self) -> None:
        """Add all that `other` has collected, including the names that only it has."""
        for name, aggregator in other._overall.items():
            self._overall.setdefault(name, aggregator.empty_copy()).merge(aggregator)
        for subset, aggregators in other._per_subset.items():
            for name, aggregator in aggregators.items():
                self._aggregator(name, subset).merge(aggregator)

    def across_ranks(self, group: Any = None) -> Self:
        """Return a new dict with what all ranks have collected.

        This is a collective call, so every rank must make it, even one that added nothing.

        Args:
            group: The process group. By default it is the world.
        """
        merged = self._copy_without_aggregators()
        for collected in gather_from_ranks(self, group):
            merged.merge(collected)
        return merged

    def _copy_without_aggregators(self) -> Self:
        other: Self = copy.copy(self)
        other._overall = {}
        other._per_subset = {}
        return other

    def _aggregator(self, name: str, subset: str | None) -> BatchAggregator:
        """Return a name's aggregator for one subset, or with None the one for all subsets."""
        if subset is None:
            return self._overall[name]
        aggregators = self._per_subset.setdefault(subset, {})
        if name not in aggregators:
            aggregators[name] = self._overall[name].empty_copy()
        return aggregators[name]


def _results_of(aggregators: Mapping[str, BatchAggregator]) -> dict[str, Any]:
    return {name: aggregator.get() for name, aggregator in aggregators.items()}


def _prefixes_of(stage: Any) -> tuple[str, ...]:
    """Return a stage's prefixes. It may be a string, or an enum such as Lightning's."""
    name = str(getattr(stage, "value", stage)).lower()
    if name not in _STAGE_PREFIXES:
        raise ConfigError(f"unknown stage {stage!r}. {suggest(stage, _STAGE_PREFIXES)}")
    return _STAGE_PREFIXES[name]


def _is_all(names: object) -> bool:
    return isinstance(names, str) and names == _ALL


def _default_mode(metrics: object, outputs: object) -> Mode | None:
    """Return the mode for names that are not listed, or None if they get no aggregator."""
    if _is_all(outputs):
        if _is_all(metrics):
            raise ConfigError("metrics and outputs cannot both be ALL")
        return Mode.CONCAT
    if metrics is None or _is_all(metrics):
        return Mode.AVERAGE
    return None


def _prefixed_names(names: Iterable[str] | str | None, prefixes: tuple[str, ...]) -> list[str]:
    """Return the names that an argument lists, each with the stage's prefix. ``ALL`` lists none."""
    if isinstance(names, str):
        names = [] if names == _ALL else [names]
    if not names:
        return []
    return [name if name.startswith(prefixes) else prefixes[0] + name for name in names]


def _row_masks(subsets: Any, pad: Any) -> dict[str | None, Bools | None]:
    """Return a mask of each subset's rows, and under the key None a mask of all rows.

    The masks leave padding out. If the batch names neither subsets nor padding, the number of rows
    is unknown, and the only mask is None.
    """
    if subsets is None and pad is None:
        return {None: None}
    subset_of_row = np.array([] if subsets is None else as_array(subsets).tolist(), object)
    is_real = np.ones(len(subset_of_row), bool)
    if pad is not None:
        is_real = ~np.array(as_array(pad).tolist(), bool)
    masks: dict[str | None, Bools | None] = {None: is_real}
    if subsets is not None:
        for subset in dict.fromkeys(subset_of_row[is_real]):
            masks[subset] = is_real & (subset_of_row == subset)
    return masks


def _select_rows(name: str, array: Any, mask: Bools | None, axis: int) -> tuple[Any, int]:
    """Return the masked rows of a value, and how many times each of their elements counts."""
    if mask is None:
        return array, 1
    if not array.ndim:  # one number stands for all rows, so it is taken whole or not at all
        if not mask.any():
            return array[None][:0], 1
        if mask.all():
            return array, len(mask)
    has_axis = -array.ndim <= axis < array.ndim
    if not has_axis or array.shape[axis] != len(mask):
        raise ConfigError(
            f"{name!r} has shape {list(array.shape)}, but it needs an entry for each of the "
            f"{len(mask)} rows to be split by subset or to leave padding out. "
            "For a loss, use reduction='none'"
        )
    index: list[Any] = [slice(None)] * array.ndim
    index[axis] = np.flatnonzero(mask).tolist()
    return array[tuple(index)], 1
