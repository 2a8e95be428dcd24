"""What a saved state records of the settings and of each subset, to recognise the same mix."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.config.rules import Stop
from shardmix.mixture.arrangements import Arrangement, digest, packing_text
from shardmix.mixture.mixture import Mixture
from shardmix.plan.plan import Layout
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.plan.spec import PlanSpec
from shardmix.util.arrays import Floats, Ints
from shardmix.util.text import printable

UNKNOWN = "-"
_SHARE = r"[0-9.][0-9.e-]{0,15}"
_SHARES = rf"{_SHARE}(,({_SHARE})?)*"
_SIZE = r"[1-9]\d{0,9}"
# Optional words, each of which is marked by its first letter.
_MARKED = rf"( b{_SIZE})?( s[1-9]\d{{0,14}})?( m\d[0-9.e+-]{{0,23}})?"
_ROW_OF_VERSION = {
    1: rf"^\d{{1,10}}( [0-9a-f-]+){{4}} {_SIZE} {_SIZE}$",
    2: rf"^\d{{1,10}}( [0-9a-f-]+){{3}} {_SHARES} {_SIZE} {_SIZE}( \d+)?( b{_SIZE})?$",
    3: rf"^\d{{1,12}}( [0-9a-f-]+){{3}} {_SHARES} {_SIZE} {_SIZE}(/{_SIZE})?( \d+)?{_MARKED}$",
}
# These settings are saved just as they are.
_PLAIN_SETTINGS = (
    "seed",
    "batch_size",
    "batching",
    "draws",
    "drop_last",
    "shuffle",
    "shuffle_window",
    "sync_ranks",
    "repeats",
    "truncate_repeats",
)


class Row(NamedTuple):
    """One subset in a state. It is saved as one string, to stay under 100 bytes.

    Attributes:
        samples: The number of its items: samples, packed rows or batches.
        arrangement: The hash of its `Arrangement`.
        content: A hash of its shards' fingerprints, or `UNKNOWN`.
        names: A hash of its shards' names, or `UNKNOWN`.
        shares: Its share at the start and after each stage. Version 1 has only a hash of them.
        sizes: The sizes of its shuffle.
        number: Its place among the subsets, if its name is shortened and so cannot be sorted.
        batch_size: Its batch size, if that is not the mix's.
        samples_in_pass: As in its `SubsetSpec`. It is for counting a subset that `adapt` removes.
        max_passes: Its cap, if it has one.
    """

    samples: int
    arrangement: str
    content: str
    names: str
    shares: str | tuple[float, ...]
    sizes: ShuffleSizes
    number: int | None = None
    batch_size: int | None = None
    samples_in_pass: int | None = None
    max_passes: float | None = None

    def text(self) -> str:
        """Return the row as it is saved."""
        words = [str(self.samples), self.arrangement, self.content, self.names]
        window, block, run = self.sizes
        words += [_shares_text(self.shares), str(window), f"{block}/{run}" if run else str(block)]
        if self.number is not None:
            words.append(str(self.number))
        if self.batch_size:
            words.append(f"b{self.batch_size}")
        if self.samples_in_pass:
            words.append(f"s{self.samples_in_pass}")
        if self.max_passes:
            words.append(f"m{self.max_passes}".removesuffix(".0"))
        return " ".join(words)

    @classmethod
    def parse(cls, text: str, version: int) -> "Row":
        """Read a row of a state with this format version, or raise a ValueError."""
        if not re.match(_ROW_OF_VERSION[version], text):
            raise ValueError(f"{printable(text)!r} does not describe a subset")
        samples, arrangement, content, names, shares, window, block, *optional = text.split()
        marked = {word[0]: word[1:] for word in optional if word[0].isalpha()}
        return cls(
            samples=int(samples),
            arrangement=arrangement,
            content=content,
            names=names,
            shares=shares if version == 1 else _parse_shares(shares),
            sizes=ShuffleSizes(int(window), *map(int, block.split("/"))),
            number=int(optional[0]) if len(optional) > len(marked) else None,
            batch_size=int(marked["b"]) if "b" in marked else None,
            samples_in_pass=int(marked["s"]) if "s" in marked else None,
            max_passes=float(marked["m"]) if "m" in marked else None,
        )


def _shares_text(shares: str | tuple[float, ...]) -> str:
    """Join some shares with commas. One that is the same as the one before is left empty."""
    words = [f"{share:.9g}".replace("0.", ".") for share in shares]
    return ",".join("" if word == before else word for word, before in zip(words, ["", *words]))


def _parse_shares(text: str) -> tuple[float, ...]:
    shares: list[float] = []
    for word in text.split(","):
        shares.append(float(word) if word else shares[-1])
    return tuple(shares)


def short(name: str) -> str:
    """Return the key of a subset in a state. Two long names may have the same."""
    quoted = json.dumps(name)
    if len(quoted) <= 24:
        return name
    return quoted[1:16].replace("\\", "") + "~" + digest(name)


def content_digest(catalog: Catalog, shards: Ints | slice = slice(None)) -> str:
    """Return a hash of some shards' fingerprints, or `UNKNOWN` if any shard has none."""
    fingerprints = catalog.rows["mark"][shards]
    return digest(fingerprints.astype("<u8").tobytes()) if fingerprints.all() else UNKNOWN


def shares_digest(schedule: Sequence[tuple[int, Floats]], subset: int) -> str:
    """Return the hash that version 1 has of a subset's shares."""
    return digest([(step, f"{shares[subset]:.7g}") for step, shares in schedule])


def shares_of_subsets(spec: PlanSpec) -> Floats:
    """Return a row for each subset, with its share at the start and after each stage."""
    return np.array([spec.first_shares, *(target for _, _, target in spec.stages)]).T


def arrangements_of(mixture: Mixture, layout: Layout) -> Iterator[Arrangement]:
    """Yield the arrangement of each subset."""
    for subset, per_draw in zip(mixture.subsets, mixture.spec.items_per_draw.tolist()):
        yield Arrangement(mixture, subset, layout.is_sequential(subset), per_draw)


def rows_of(mixture: Mixture, layout: Layout) -> dict[str, Row]:
    """Return the row of each subset, by its whole name."""
    rules = mixture.spec.rules
    contents = {catalog: content_digest(catalog) for catalog in mixture.catalogs}
    shares = shares_of_subsets(mixture.spec).tolist()
    rows = {}
    for number, arrangement in enumerate(arrangements_of(mixture, layout)):
        subset = arrangement.subset
        per_draw = arrangement.items_per_draw
        has_other_batch_size = rules.per_subset and per_draw != rules.batch_size
        rows[subset.name] = Row(
            samples=subset.size,
            arrangement=arrangement.digest,
            content=contents[subset.catalog],
            names=subset.catalog.names_digest or UNKNOWN,
            shares=tuple(shares[number]),
            sizes=layout.sizes[subset.name],
            number=None if short(subset.name) == subset.name else number,
            batch_size=per_draw if has_other_batch_size else None,
            samples_in_pass=subset.items.shape.samples_in_pass,
            max_passes=subset.max_passes,
        )
    return rows


def settings_of(mixture: Mixture) -> dict[str, Any]:
    """Return the settings that decide the order, as they are saved.

    Those that later releases have added are saved only when they are in use.
    """
    settings = mixture.settings
    saved = {key: getattr(settings, key) for key in _PLAIN_SETTINGS}
    saved["sync_ranks"] = settings.ranks_share_draws
    saved["stop"] = _stop_text(settings.stop)
    if scales := settings.scales:
        updates = [(update.epoch, update.min, update.max) for update in scales.updates]
        saved["scales"] = digest([scales.base, scales.min, scales.max, scales.count, updates])
    if settings.pack:
        saved["pack"] = packing_text(settings.pack, settings)
    return saved


def _stop_text(stop: Stop) -> str:
    if count := stop.steps or stop.amount:
        return f"{stop.rule} {count}"
    if stop.rule != "up_down":
        return stop.rule
    rule = stop.up_down
    detail = [rule.points, rule.margin, rule.required_ratio, rule.min_induced_ratio]
    return f"up_down {digest(detail)}"


def can_keep_access(mixture: Mixture, catalog: Catalog, sequential: bool) -> bool:
    """Return whether shards that were indexed or moved since can still be read as they were.

    An `access` that the user has set is never overruled.
    """
    is_set = mixture.settings.subsets[catalog.name].access is not None
    return not is_set and (sequential or catalog.seekable)


def saved_access(mixture: Mixture, layout: Layout, rows: Mapping[str, Row]) -> dict[str, bool]:
    """Find the subsets that were saved under another access than a layout's, and can keep it.

    Return for each whether that access is sequential.
    """
    found = {}
    for subset, per_draw in zip(mixture.subsets, mixture.spec.items_per_draw):
        row = rows.get(subset.name)
        sequential = not layout.is_sequential(subset)
        if row is None or not can_keep_access(mixture, subset.catalog, sequential):
            continue
        if Arrangement(mixture, subset, sequential, per_draw).matches(row.arrangement):
            found[subset.name] = sequential
    return found


def has_same_shards(row: Row, catalog: Catalog) -> bool:
    """Return whether a catalog has the shards of a row, as far as that can be told.

    This goes by their content, which stays when they are renamed, or else by their names.
    """
    content = content_digest(catalog)
    if UNKNOWN not in (row.content, content):
        return row.content == content
    return may_be_equal(row.names, catalog.names_digest or UNKNOWN)


def may_be_equal(one: str, other: str) -> bool:
    """Return whether two hashes are equal, or one is unknown."""
    return one == other or UNKNOWN in (one, other)
