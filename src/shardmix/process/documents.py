"""Finds each sample's document for `pack`, with the labels and masks beside it."""

from collections.abc import Hashable, Mapping
from typing import Any

from shardmix.catalog.selecting.tokens.stored import document_of
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.process.collate import Sample
from shardmix.read.raw_batch import RawBatch


class Documents:
    """Makes what `Tokenizer.ids` takes, of the samples of one subset of the config.

    Attributes:
        field: The name of the field that has the documents.
    """

    def __init__(self, settings: Settings, name: str) -> None:
        pack = settings.token_pack_of(name)
        assert pack is not None
        self.field = pack.document_field
        self._is_text = pack.takes_text
        self._label_fields = pack.beside_tokens  # those of labels and of masks
        # Labels and masks that only `pack` has asked for.
        self._unlisted: set[str] = set()
        # Where all fields are read, they keep stored names such as labels.npy. These are the roles.
        self._roles: dict[str, str] = {}
        if settings.for_samples_of(name).fields:
            self._unlisted = set(self._label_fields) - settings.listed_fields_of(name).keys()
        else:
            picks = {self.field: settings.document_pick_of(name), **settings.beside_tokens_of(name)}
            self._roles = {stored: role for role in picks for stored in choices_in(picks[role])}

    @property
    def form(self) -> Hashable:
        """All that `in_columns` goes by. Subsets that have the same can share a call of it."""
        return self.field, self._is_text, *self._label_fields

    def in_columns(self, raw: RawBatch, columns: Mapping[str, list[Any]]) -> list[Any]:
        """Return the documents of a batch that is not decoded or transformed, from its columns."""
        contents = columns.get(self.field) or [None] * len(raw.keys)
        read_fields = {column.name for column in raw.columns}
        names = [name for name in self._label_fields if name in read_fields]
        if not names:
            return contents
        return [
            document_of(content, dict(zip(names, labels)), self._is_text)
            for content, *labels in zip(contents, *(columns[name] for name in names))
        ]

    def before_transform(self, sample: Sample) -> Sample:
        """Drop the labels and masks that a sample lacks, if only `pack` has asked for them."""
        return {
            name: value
            for name, value in sample.items()
            if value is not None or name not in self._unlisted
        }

    def of_sample(self, sample: Sample) -> Any:
        """Return the document of a sample that has been decoded and transformed."""
        found = {name: sample[name] for name in (self.field, *self._label_fields) if name in sample}
        for stored, role in self._roles.items():
            if stored in sample:
                found.setdefault(role, sample[stored])
        return document_of(found.pop(self.field, None), found, self._is_text)
