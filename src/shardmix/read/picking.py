"""The `fields` setting: which of a sample's files are read, and under which names."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, plain, some
from shardmix.formats.tar.samples import Shard
from shardmix.shards.catalog import Catalog
from shardmix.storage.store import Storage, at

_LOOKED_AT = 2000  # samples in which a picked field must occur


class Column(NamedTuple):
    name: str  # in the batch
    field: str  # in the shard, whose extension says how to decode it


class Picker:
    def __init__(self, fields: Mapping[str, str] | None) -> None:
        self.choices = {name: text.rstrip("?").split(";") for name, text in (fields or {}).items()}
        self.required = [name for name, text in (fields or {}).items() if not text.endswith("?")]
        self._known: dict[tuple[str, ...], list[Column]] = {}

    def columns(self, fields: tuple[str, ...]) -> list[Column]:
        """What is read from a sample that has these fields."""
        found = self._known.get(fields)
        if found is None:
            if len(self._known) > 10_000:
                self._known.clear()
            choices = self.choices or {field: [field] for field in fields}
            best = {name: next((field for field in own if field in fields), None) for name, own in choices.items()}
            found = self._known[fields] = [Column(name, field) for name, field in best.items() if field is not None]
        return found


def check_fields(settings: Settings, catalogs: Iterable[Catalog]) -> None:
    """Refuse a misspelt name in `fields` or `decode` before training, by the first samples of each subset."""
    unmatched: dict[str, set[str]] = {}  # names in decode, with the fields that were there instead
    matched = {"*"}
    for catalog in catalogs:
        handling = settings.handling(catalog.name)
        picker, seen = Picker(handling.fields), set[str]()
        unpicked, undecoded = set(picker.required), set(handling.decode or ()) - matched - picker.choices.keys()
        shard = int((catalog.rows["count"] > 0).argmax())
        samples = Shard(Storage(catalog.options, settings), catalog.url(shard), ahead=2**18).samples(payloads=False)
        try:
            with at(catalog.place(shard)), contextlib.closing(samples):
                for _, files in itertools.islice(samples, _LOOKED_AT if unpicked or undecoded else 0):
                    seen.update(files)
                    unpicked -= {column.name for column in picker.columns(tuple(files))}
                    undecoded -= {name for name in undecoded if name.lower() in files}
                    if not unpicked and not undecoded:
                        break
        except DataError:  # reading reports it, or substitutes
            continue
        for name in sorted(unpicked):
            raise ConfigError(
                f"{catalog.place(shard)}: fields.{plain(name)} asks for {';'.join(picker.choices[name])!r}, but the "
                f"samples have {some(sorted(seen), 10)}. End the value with ? if the field may be absent"
            )
        matched |= set(handling.decode or ()) - undecoded
        for name in undecoded:
            unmatched.setdefault(name, set()).update(seen)
    for name in sorted(unmatched.keys() - matched):
        raise ConfigError(
            f"decode names the field {plain(name)!r}, but the samples have {some(sorted(unmatched[name]), 10)}. If "
            "the field is rare, list it in fields with a ? at its end"
        )
