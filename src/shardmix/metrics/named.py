"""Collects many named quantities over batches, overall and by subset."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final, Self

import numpy as np

from shardmix.config.model import checked
from shardmix.config.values import Real
from shardmix.errors import ConfigError
from shardmix.metrics.aggregator import BatchAggregator, Mode, as_array, from_all_ranks
from shardmix.util.text import first_few, suggest

_ALL: Final = "ALL"
_VALIDATION, _PREDICTION = ("val_", "valid_"), ("pred_", "predict_")
# The prefixes of each stage. The first is the one that is added.
_STAGES = {
    **dict.fromkeys(("train", "training", "fit"), ("",)),
    **dict.fromkeys(("val", "valid", "validate", "validation"), _VALIDATION),
    **dict.fromkeys(("test", "testing"), ("test_",)),
    **dict.fromkeys(("pred", "predict", "prediction"), _PREDICTION),
}


class BatchAggregatorDict(Mapping[str, BatchAggregator]):
    """Maps names to aggregators, which are made when they are first looked up.

    `metrics` are averaged and `outputs` are concatenated. One of the two may be ``ALL``, as `metrics` is unless
    `outputs` is. `aggregators` beat outputs, which beat metrics, and names in `exclude` get none. A `stage` puts its
    prefix on all these names, but not on the names that are looked up or added.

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
        prefixes = _STAGES.get(str(getattr(stage, "value", stage)).lower())
        if prefixes is None:
            raise ConfigError(f"unknown stage {stage!r}. {suggest(stage, _STAGES)}")
        all_outputs = isinstance(outputs, str) and outputs == _ALL
        all_metrics = (
            not all_outputs if metrics is None else isinstance(metrics, str) and metrics == _ALL
        )
        if all_outputs and all_metrics:
            raise ConfigError("metrics and outputs cannot both be ALL")

        def staged(names: Iterable[str] | str | None) -> list[str]:
            listed = ([] if names == _ALL else [names]) if isinstance(names, str) else names or []
            return [name if name.startswith(prefixes) else prefixes[0] + name for name in listed]

        given = dict(zip(staged(aggregators), (aggregators or {}).values()))
        if wrong := [
            name
            for name, aggregator in given.items()
            if not isinstance(aggregator, BatchAggregator)
        ]:
            raise ConfigError(
                f"aggregators must be BatchAggregator objects, and these are not: {first_few(wrong)}"
            )
        self._excluded = set(staged(exclude))
        self._default = Mode.CONCAT if all_outputs else Mode.AVERAGE if all_metrics else None
        listed = {name: BatchAggregator(Mode.AVERAGE) for name in staged(metrics)}
        listed |= {name: BatchAggregator(Mode.CONCAT) for name in staged(outputs)} | given
        self._overall = {
            name: aggregator for name, aggregator in listed.items() if name not in self._excluded
        }
        self._subsets: dict[str, dict[str, BatchAggregator]] = {}

    def __getitem__(self, name: str) -> BatchAggregator:
        if name not in self._overall and name not in self._excluded and self._default:
            self._overall[name] = BatchAggregator(self._default)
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
        """Add one batch's values. Names that have no aggregator are passed over.

        The rows are grouped by ``__subset__``, and those in ``__pad__`` are left out. Both come from `batch`, or
        else from `values`. A single number is taken as the mean, or under ``SUM`` the sum, of all the batch's rows.
        """
        marks = values if batch is None else batch
        if not isinstance(values, Mapping) or not isinstance(marks, Mapping):
            raise ConfigError("add takes a dict of values, and a batch that is a dict")
        groups, shares = _groups(marks.get("__subset__"), marks.get("__pad__")), []
        for name, value in values.items():  # all are checked before any is added
            overall = self._overall.get(name) if name.startswith("__") else self.get(name)
            if overall is not None:
                array = as_array(value)
                shares += [
                    (name, subset, *_rows(name, array, rows, overall))
                    for subset, rows in groups.items()
                ]
        for name, subset, own, count in shares:
            target = self._overall[name] if subset is None else self._of_subset(subset, name)
            target.add(
                own, checked(Real, weight, "weight") * count if target.mode is Mode.AVERAGE else 1
            )

    def _of_subset(self, subset: str, name: str) -> BatchAggregator:
        own = self._subsets.setdefault(subset, {})
        return own.get(name) or own.setdefault(name, self._overall[name]._empty())

    def results(self) -> dict[str, Any]:
        """Each name's result over all subsets."""
        return {name: aggregator.get() for name, aggregator in self._overall.items()}

    def by_subset(self) -> dict[str, dict[str, Any]]:
        """Each subset's results."""
        return {
            subset: {name: a.get() for name, a in self._subsets[subset].items()}
            for subset in sorted(self._subsets)
        }

    def reset(self) -> None:
        """Forget all that was added."""
        for aggregator in self._overall.values():
            aggregator.reset()
        self._subsets = {}

    def merge(self, other: "BatchAggregatorDict") -> None:
        """Take in all that another has collected."""
        for name, aggregator in other._overall.items():
            self._overall.setdefault(name, aggregator._empty()).merge(aggregator)
        for subset, own in other._subsets.items():
            for name, aggregator in own.items():
                self._of_subset(subset, name).merge(aggregator)

    def across_ranks(self, group: Any = None) -> Self:
        """A new dict with what all ranks have collected. Every rank must call this, even one that added nothing."""
        merged = copy.copy(self)
        merged._overall, merged._subsets = {}, {}
        for other in from_all_ranks(self, group):
            merged.merge(other)
        return merged


def _groups(subsets: Any, pad: Any) -> dict[Any, Any]:
    """Which rows belong to each subset, and under None to any. The rows are None where nothing tells them apart."""
    if subsets is None and pad is None:
        return {None: None}
    names = np.array([] if subsets is None else as_array(subsets).tolist(), object)
    real = np.ones(len(names), bool) if pad is None else ~np.array(as_array(pad).tolist(), bool)
    return {None: real} | {
        name: real & (names == name) for name in dict.fromkeys(names[real[: len(names)]])
    }


def _rows(name: str, array: Any, rows: Any, aggregator: BatchAggregator) -> tuple[Any, int]:
    """The part of a value that belongs to some rows, and how many times each of its elements counts."""
    if rows is None:
        return array, 1
    if not array.ndim and (rows.all() or not rows.any()):
        return (array, len(rows)) if rows.any() else (array[None][:0], 1)
    axis = (aggregator._axes or (0,))[0] if aggregator.mode is Mode.CONCAT else 0
    if not -array.ndim <= axis < array.ndim or array.shape[axis] != len(rows):
        raise ConfigError(
            f"{name!r} has shape {list(array.shape)}, but it needs an entry for each of the {len(rows)} rows to "
            "be split by subset or to leave padding out. For a loss, use reduction='none'"
        )
    return array[(slice(None),) * (axis % array.ndim) + (np.flatnonzero(rows).tolist(),)], 1
