"""What a saved state notes of the settings and of each subset, so that it can tell whether a mix is the same."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.config.settings import Settings
from shardmix.mixture.arrangements import Arrangement, digest
from shardmix.mixture.mixture import Mixture
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec
from shardmix.util.arrays import Floats, Ints
from shardmix.util.text import first_few, printable

UNKNOWN = "-"
_SHARE = r"[0-9.][0-9.e-]{0,15}"
ROW_OF_VERSION = {
    1: r"^\d{1,10}( [0-9a-f-]+){4} [1-9]\d{0,9} [1-9]\d{0,9}$",
    2: rf"^\d{{1,10}}( [0-9a-f-]+){{3}} {_SHARE}(,({_SHARE})?)*( [1-9]\d{{0,9}}){{2}}( \d+)?( b[1-9]\d{{0,9}})?$",
}


class Row(NamedTuple):
    """One subset. It is saved as one string, to stay under 100 bytes."""

    samples: int
    arrangement: str  # which samples, in which shards, read how
    content: str
    names: str
    shares: (
        str | tuple[float, ...]
    )  # at the start and after each stage. Version 1 has only a digest
    window: int
    block: int
    number: int | None = None  # among the subsets, if its name is shortened and so cannot be sorted
    batch_size: int | None = None  # where it is not the mix's

    def text(self) -> str:
        written = [f"{share:.9g}".replace("0.", ".") for share in self.shares]
        # A share that a stage leaves alone is left out.
        shares = ",".join(
            "" if share == last else share for share, last in zip(written, ["", *written])
        )
        words = [
            self.samples,
            self.arrangement,
            self.content,
            self.names,
            shares,
            self.window,
            self.block,
        ]
        optional = [self.number, self.batch_size and f"b{self.batch_size}"]
        return " ".join(str(word) for word in words + optional if word is not None)

    @classmethod
    def parse(cls, text: str, version: int) -> "Row":
        if not re.match(ROW_OF_VERSION[version], text):
            raise ValueError(f"{printable(text)!r} does not describe a subset")
        samples, arrangement, content, names, shares, window, block, *optional = text.split()
        values: list[float] = []
        for share in shares.split(",") if version > 1 else ():
            values.append(float(share) if share else values[-1])
        batch_size = int(optional.pop()[1:]) if optional and optional[-1].startswith("b") else None
        number = int(optional[0]) if optional else None
        data = int(samples), arrangement, content, names
        return cls(*data, tuple(values) or shares, int(window), int(block), number, batch_size)


def short(name: str) -> str:
    """The key of a subset in a state. Two long names may have the same."""
    return (
        name
        if len(json.dumps(name)) <= 24
        else json.dumps(name)[1:16].replace("\\", "") + "~" + digest(name)
    )


def content_digest(catalog: Catalog, shards: Ints | slice = slice(None)) -> str:
    marks = catalog.rows["mark"][shards]
    return digest(marks.astype("<u8").tobytes()) if marks.all() else UNKNOWN


def shares_digest(schedule: Sequence[tuple[int, Floats]], subset: int) -> str:
    """All that version 1 keeps of a subset's shares."""
    return digest([(step, f"{shares[subset]:.7g}") for step, shares in schedule])


def rows_of(mixture: Mixture, layout: Layout) -> dict[str, Row]:
    spec, contents = (
        mixture.spec,
        {catalog: content_digest(catalog) for catalog in mixture.catalogs},
    )
    shares = np.array([spec.first_shares, *(target for _, _, target in spec.stages)]).T.tolist()
    rows = {}
    for number, (subset, per_draw) in enumerate(zip(mixture.subsets, spec.items_per_draw.tolist())):
        window, block = layout.sizes[subset.name]
        rows[subset.name] = Row(
            samples=subset.size,
            arrangement=Arrangement(mixture, subset, layout.is_sequential(subset), per_draw).digest,
            content=contents[subset.catalog],
            names=subset.catalog.names_digest or UNKNOWN,
            shares=tuple(shares[number]),
            window=window,
            block=block,
            batch_size=per_draw
            if spec.rules.per_subset and per_draw != spec.rules.batch_size
            else None,
            number=None if short(subset.name) == subset.name else number,
        )
    return rows


def settings_of(settings: Settings) -> dict[str, Any]:
    """The settings that decide the order. Those of later versions are saved only when they are in use."""
    stop = settings.stop
    simple = "seed batch_size batching draws drop_last shuffle shuffle_window sync_ranks repeats truncate_repeats"
    saved = {key: getattr(settings, key) for key in simple.split()}
    rule = stop.up_down
    detail = [rule.points, rule.margin, rule.required_ratio, rule.min_induced_ratio]
    saved["stop"] = (
        f"steps {stop.steps}"
        if stop.steps
        else f"up_down {digest(detail)}"
        if stop.rule == "up_down"
        else stop.rule
    )
    if scales := settings.scales:
        saved["scales"] = digest(
            [
                scales.base,
                scales.min,
                scales.max,
                scales.count,
                [(u.epoch, u.min, u.max) for u in scales.updates],
            ]
        )
    if pack := settings.pack:
        saved["pack"] = f"{pack.length} {settings.too_long}"
    if settings.ranks_share_draws:
        saved["sync_ranks"] = True
    return saved


def can_keep_access(mixture: Mixture, catalog: Catalog, sequential: bool) -> bool:
    """Whether shards that were indexed or moved since can still be read as they were. `access` is not overruled."""
    return mixture.settings.subsets[catalog.name].access is None and (
        sequential or catalog.seekable
    )


def saved_access(mixture: Mixture, then: Mapping[str, Row]) -> dict[str, bool]:
    """The subsets that were saved under the other access, and can go on with it, and whether that is sequential."""
    found = {}
    for subset, per_draw in zip(mixture.subsets, mixture.spec.items_per_draw):
        row, other = then.get(subset.name), not subset.sequential
        matches = row and Arrangement(mixture, subset, other, per_draw).matches(row.arrangement)
        if matches and can_keep_access(mixture, subset.catalog, other):
            found[subset.name] = other
    return found


def same_shards(row: Row, content: str, names: str) -> bool:
    """By their content, which stays when they are renamed, or else by their names."""
    if UNKNOWN not in (row.content, content):
        return row.content == content
    return UNKNOWN in (row.names, names) or row.names == names


def subset_changes(
    then: Mapping[str, Row], stages: Sequence[tuple[int, int]], mixture: Mixture, layout: Layout
) -> Iterator[str]:
    """How a mixture differs from the one that had these rows, and stages with these steps and ramps."""
    now, spec = rows_of(mixture, layout), mixture.spec
    if gone := then.keys() - now.keys():
        yield f"the state has subsets that the mix lacks: {first_few(sorted(gone))}"
    if new := now.keys() - then.keys():
        yield f"the mix has subsets that the state lacks: {first_few(sorted(new))}"
    for number, (name, row) in enumerate(now.items()):
        if name not in then:
            continue
        old, subset = then[name], mixture.subsets[number]
        arrangement = Arrangement(
            mixture, subset, layout.is_sequential(subset), int(spec.items_per_draw[number])
        )
        if change := _change_of_data(old, row, arrangement):
            yield f"subset {printable(name)!r} {change}"
        elif not _same_shares(old, row, stages, spec, number):
            yield f"subset {printable(name)!r} has another weight or schedule"


def _change_of_data(old: Row, row: Row, arrangement: Arrangement) -> str | None:
    """Say how a subset's samples differ from those of a saved row, by the one cause where its digests show that."""
    rules, is_arranged = arrangement.mixture.spec.rules, not arrangement.subset.items.are_samples
    has_same_shards = same_shards(old, row.content, row.names)
    if old.samples != row.samples and not is_arranged:
        return f"had {old.samples} samples and now has {row.samples}"
    if old.samples == row.samples:
        if old.arrangement == row.arrangement or arrangement.matches(old.arrangement):
            return None if has_same_shards else "has other shards"
        batch_size = (old.batch_size or rules.batch_size) if rules.per_subset else 1
        if change := arrangement.change_of_reading(old.arrangement, batch_size):
            return change
    if not has_same_shards and (is_arranged or arrangement.subset.selected.samples is not None):
        return "has other shards"
    return arrangement.change_of_samples(old.arrangement)


def _same_shares(
    old: Row, row: Row, stages: Sequence[tuple[int, int]], spec: PlanSpec, number: int
) -> bool:
    if isinstance(old.shares, str):
        return old.shares == shares_digest(spec.schedule, number)
    if spec.stop.each_once:  # which has no use for them
        return True
    return list(stages) == [stage[:2] for stage in spec.stages] and np.allclose(
        old.shares, row.shares, 1e-7, 0
    )
