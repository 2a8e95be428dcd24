"""The `fields` setting: which of a sample's files or columns are read, and under which names."""

from typing import NamedTuple

from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.formats.base import RESERVED, WHOLE, ShardFormat


class Column(NamedTuple):
    """A field as it goes into a batch."""

    name: str  # in the batch
    field: str  # in the shard, whose extension says how to decode it
    of_row: bool = False  # then its values are Python's, and need not be bytes


UNPARSED = Column(WHOLE, WHOLE)
KEY = "__key__"  # the name of a row's key column, until its values become the batch's keys


class FieldPicker:
    """Chooses the fields of a subset's samples in its own shards, or in those of one of its joins."""

    def __init__(
        self, settings: Settings, subset: str, join: str | None, shard_format: ShardFormat
    ) -> None:
        own, fields = settings.subsets[subset], settings.for_samples_of(subset).fields
        self.choices = {
            name: choices_in(text) for name, text in (fields or {}).items()
        }  # in any of these shards
        self.required = [name for name, text in (fields or {}).items() if not text.endswith("?")]
        self.prefix = f"{join}." if join else ""  # by which the user knows these shards' fields
        self._has_rows, self._key = shard_format.has_rows, (own.join[join] if join else own).key
        self._picks = own.picks_from(join, fields)
        if self._picks and not self._has_rows:  # a tar's fields ignore case
            self._picks = {
                name: [field.lower() for field in choices] for name, choices in self._picks.items()
            }
        self.identity = repr(
            (self._picks, self._key, self.prefix)
        )  # the same for pickers that choose alike
        self._known: dict[tuple[str, ...], tuple[Column, ...]] = {(WHOLE,): (UNPARSED,)}

    def columns(self, fields: tuple[str, ...]) -> tuple[Column, ...]:
        """What is read from a sample that has these fields."""
        found = self._known.get(fields)
        if found is None:
            if len(self._known) > 10_000:
                self._known = {(WHOLE,): (UNPARSED,)}
            found = self._known[fields] = self._choose(fields)
        return found

    def choices_here(self, name: str) -> list[str]:
        """Return the fields of these shards that a name in the batch may come from, best first."""
        return (self._picks or {}).get(name, [])

    def _default_name(self, field: str) -> str | None:
        """Name a field where `fields` is not set. A column that is called like one of the batch's gets a prefix."""
        if self.prefix + field not in RESERVED:
            return self.prefix + field
        return f"stored{field}" if self._has_rows and field != self._key else None

    def _choose(self, fields: tuple[str, ...]) -> tuple[Column, ...]:
        picks = self._picks
        if picks is None:
            picks = {name: [field] for field in fields if (name := self._default_name(field))}
        picks = picks | ({KEY: [self._key]} if self._key else {})
        best = {
            name: next((field for field in choices if field in fields), None)
            for name, choices in picks.items()
        }
        return tuple(
            Column(name, field, self._has_rows) for name, field in best.items() if field is not None
        )
