"""The `fields` setting: which of a sample's files are read, and under which names."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.formats.base import WHOLE
from shardmix.mixture.mixture import Mixture
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.text import first_few, printable
from shardmix.util.threads import in_order

_LOOKED_AT = 2000  # samples in which a picked field must occur


class Column(NamedTuple):
    """A field as it goes into a batch."""

    name: str  # in the batch
    field: str  # in the shard, whose extension says how to decode it


UNPARSED = Column(WHOLE, WHOLE)


class FieldPicker:
    """Chooses the fields of one subset's samples."""

    def __init__(self, fields: Mapping[str, str] | None) -> None:
        self.choices = {name: text.rstrip("?").split(";") for name, text in (fields or {}).items()}
        self.required = [name for name, text in (fields or {}).items() if not text.endswith("?")]
        self._known: dict[tuple[str, ...], tuple[Column, ...]] = {}

    def columns(self, fields: tuple[str, ...]) -> tuple[Column, ...]:
        """What is read from a sample that has these fields."""
        found = self._known.get(fields)
        if found is None:
            if len(self._known) > 10_000:
                self._known.clear()
            choices = self.choices or {field: [field] for field in fields}
            best = {name: next((field for field in own if field in fields), None) for name, own in choices.items()}
            picked = tuple(Column(name, field) for name, field in best.items() if field is not None)
            found = self._known[fields] = (UNPARSED,) if fields == (WHOLE,) else picked
        return found


def check_fields(mixture: Mixture) -> None:
    """Refuse a misspelt name in `fields` or `decode` before training, by the first samples of each subset."""
    settings, monitor, matched = mixture.settings, Monitor(), {"*"}
    unmatched: dict[str, set[str]] = {}  # names in decode, with the fields that were there instead

    def look(catalog: Catalog) -> None:
        own = settings.for_samples_of(catalog.name)
        picker, seen = FieldPicker(own.fields), set[str]()
        unpicked, undecoded = set(picker.required), set(own.decode or ()) - matched - picker.choices.keys()
        shard = int((catalog.rows["count"] > 0).argmax())
        storage = Storage(catalog.storage_options, settings, monitor)
        samples = catalog.format.scan(storage, catalog.url(shard), values=False, piece=2**18)
        try:
            with errors_at(catalog.describe_shard(shard)), contextlib.closing(samples):
                for _, fields in itertools.islice(samples, _LOOKED_AT if unpicked or undecoded else 0):
                    seen.update(fields)
                    unpicked -= {column.name for column in picker.columns(tuple(fields))}
                    undecoded -= {name for name in undecoded if name.lower() in fields}
                    if not unpicked and not undecoded:
                        break
        except DataError:  # reading reports it, or substitutes
            return
        for name in sorted(unpicked):
            raise ConfigError(
                f"{catalog.describe_shard(shard)}: fields.{printable(name)} asks for "
                f"{';'.join(picker.choices[name])!r}, but the samples have {first_few(sorted(seen), 10)}. End the "
                "value with ? if the field may be absent. A key ends at the first dot of a file's name"
            )
        matched.update(set(own.decode or ()) - undecoded)
        for name in undecoded:
            unmatched.setdefault(name, set()).update(seen)

    list(in_order(look, mixture.catalogs, SUBSETS_AT_ONCE, "Looking at the fields of subsets"))
    mixture.opener.traffic.update(monitor.take())
    for name in sorted(unmatched.keys() - matched):
        raise ConfigError(
            f"decode names the field {printable(name)!r}, but the samples have "
            f"{first_few(sorted(unmatched[name]), 10)}. If the field is rare, list it in fields with a ? at its end"
        )
