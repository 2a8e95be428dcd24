"""The `fields` setting: which of a sample's files or columns are read, and under which names."""

from typing import Any, NamedTuple

from shardmix.config.clips import is_read_for_times
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.formats.base import DOCUMENTS, RESERVED, WHOLE, ShardFormat
from shardmix.formats.tokens.stretches import StretchFormat
from shardmix.storage.loose_files import NamedFiles

KEY = "__key__"  # the name of the field that `key` names, until it gives the batch's keys
_MOST_REMEMBERED = 10_000  # sets of stored fields


class Column(NamedTuple):
    """A field as it goes into a batch."""

    name: str  # in the batch
    field: str  # in the shard, whose extension says how to decode it
    of_row: bool = False  # then its values are Python's, and need not be bytes
    extension: str = ""  # of the loose files that a row names, if it says how to decode them


UNPARSED = Column(WHOLE, WHOLE)


def read_field(column: Column, value: Any) -> tuple[Column, Any]:
    """Return a field as a batch has it. If it names files, they are read, or give a `DataError`."""
    if type(value) is not NamedFiles:
        return column, value
    return column._replace(extension=value.extension), value.read()


class FieldPicker:
    """Chooses the fields of a subset's samples in its own shards, or in those of one of its joins.

    Attributes:
        choices: For each name in the batch, the fields that it may come from, best first. They may
            be in any of the subset's shards. It is empty if `fields` is not set.
        required: The names that every sample should have.
        prefix: What stands before these shards' fields where the user names them.
        identity: It is equal for pickers that choose alike.
    """

    def __init__(
        self, settings: Settings, subset: str, join: str | None, shard_format: ShardFormat
    ) -> None:
        subset_settings = settings.subsets[subset]
        fields = settings.for_samples_of(subset).fields
        self.choices = {
            name: choices_in(text)
            for name, text in (fields or {}).items()
            if not is_read_for_times(name)
        }
        self.required = [name for name, text in (fields or {}).items() if not text.endswith("?")]
        self.prefix = f"{join}." if join else ""
        self._holds_values = not shard_format.fields_are_files
        self._key = subset_settings.join[join].key if join else subset_settings.key
        self._key_fields = [self._key] if self._key else []
        if self._key and shard_format.fields_are_files:  # the key is a path, such as json.id
            parts = self._key.lower().split(".")
            self._key_fields = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        self._picks = subset_settings.picks_from(join, fields)
        if self._picks and shard_format.fields_are_files:  # whose extensions ignore case
            self._picks = {
                name: [field.lower() for field in choices] for name, choices in self._picks.items()
            }
        if self._picks and isinstance(shard_format, StretchFormat):
            self._picks = self._picks | {DOCUMENTS: [DOCUMENTS]}
        self.identity = repr((self.choices, self._picks, self._key, self.prefix))
        self._remembered: dict[tuple[str, ...], tuple[Column, ...]] = {}

    def columns(self, fields: tuple[str, ...]) -> tuple[Column, ...]:
        """Return what is read from a sample that has these fields."""
        found = self._remembered.get(fields)
        if found is None:
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered = {}
            found = self._remembered[fields] = self._choose(fields)
        return found

    def choices_here(self, name: str) -> list[str]:
        """Return the fields of these shards that a name in the batch may come from, best first."""
        return (self._picks or {}).get(name, [])

    def _choose(self, fields: tuple[str, ...]) -> tuple[Column, ...]:
        if fields == (WHOLE,):
            return (UNPARSED,)
        picks = self._picks
        if picks is None:
            picks = {name: [field] for field in fields if (name := self._default_name(field))}
        if self._key:
            picks = picks | {KEY: self._key_fields}
        columns = []
        for name, choices in picks.items():
            present = [field for field in choices if field in fields]
            if present:
                columns.append(Column(name, present[0], self._holds_values))
        return tuple(columns)

    def _default_name(self, field: str) -> str | None:
        """Name a field where `fields` is not set. The batch's own names are not given away."""
        if self.prefix + field not in RESERVED:
            return self.prefix + field
        return f"stored{field}" if self._holds_values and field != self._key else None
