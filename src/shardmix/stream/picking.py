"""The `fields` setting: which of a sample's files are read, and under which names."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from shardmix.errors import ConfigError, DataError, plain, some
from shardmix.shards.catalog import Catalog
from shardmix.shards.samples import Shard
from shardmix.shards.storage.store import Storage, at
from shardmix.shards.tar import Member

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

    def values(self, files: Mapping[str, Member]) -> list[tuple[Column, bytes]]:
        return [(column, files[column[1]][6]) for column in self.columns(tuple(files))]

    def check(self, catalog: Catalog, storage: Storage) -> None:
        """Refuse a misspelt field before training, by the first samples of the subset's first shard."""
        missing, seen = set(self.required), set[str]()
        shard = int((catalog.rows["count"] > 0).argmax())
        samples = Shard(storage, catalog.url(shard), ahead=2**18).samples(payloads=False)
        try:
            with at(catalog.place(shard)), contextlib.closing(samples):
                for _, files in itertools.islice(samples, _LOOKED_AT if missing else 0):
                    seen.update(files)
                    missing -= {column.name for column in self.columns(tuple(files))}
                    if not missing:
                        return
        except DataError:  # reading reports it, or substitutes
            return
        for name in sorted(missing):
            raise ConfigError(
                f"{catalog.place(shard)}: fields.{plain(name)} asks for {';'.join(self.choices[name])!r}, but the "
                f"samples have {some(sorted(seen), 10)}. End the value with ? if the field may be absent"
            )
