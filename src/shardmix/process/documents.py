"""Finds each sample's document for `pack`, with the labels and masks beside it."""

from collections.abc import Mapping
from typing import Any

from shardmix.catalog.selecting.tokens.stored import document_of
from shardmix.config.lengths import Pack
from shardmix.config.subset import choices_in
from shardmix.mixture.mixture import Mixture
from shardmix.process.collate import Sample
from shardmix.read.raw_batch import RawBatch


class Documents:
    """Makes what `Tokenizer.ids` takes. Subsets are given by their numbers in the mixture."""

    def __init__(self, mixture: Mixture, pack: Pack) -> None:
        self._settings = mixture.settings
        self._subsets = mixture.subsets
        self._field = pack.document_field
        self._is_text = pack.tokenizer is not None
        self._label_fields = pack.beside_tokens  # those of labels and of masks
        self._label_field_set = frozenset(self._label_fields)
        self._stored_names: dict[int, dict[str, str]] = {}  # by subset

    def in_columns(self, raw: RawBatch, columns: Mapping[str, list[Any]]) -> list[Any]:
        """Return the documents of a batch that is not decoded or transformed, from its columns."""
        contents = columns.get(self._field) or [None] * len(raw.keys)
        read_fields = {column.name for column in raw.columns}
        names = [name for name in self._label_fields if name in read_fields]
        if not names:
            return contents
        return [
            document_of(content, dict(zip(names, labels)), self._is_text)
            for content, *labels in zip(contents, *(columns[name] for name in names))
        ]

    def before_transform(self, subset: int, sample: Sample) -> Sample:
        """Drop the labels and masks that a sample lacks, if only `pack` has asked for them."""
        if not self._subsets[subset].sample_settings.fields:
            return sample
        listed = self._settings.listed_fields_of(self._subsets[subset].catalog.name)
        unlisted = self._label_field_set - listed.keys()
        return {
            name: value
            for name, value in sample.items()
            if value is not None or name not in unlisted
        }

    def of_sample(self, subset: int, sample: Sample) -> Any:
        """Return the document of a sample that has been decoded and transformed."""
        labels = {name: sample[name] for name in self._label_fields if name in sample}
        for stored, name in self._stored_names_in(subset).items():
            if stored in sample:
                labels.setdefault(name, sample[stored])
        return document_of(sample.get(self._field), labels, self._is_text)

    def _stored_names_in(self, subset: int) -> dict[str, str]:
        """Map the stored names of labels and masks, such as labels.npy, to their roles.

        Samples keep those names only where all fields are read.
        """
        if subset not in self._stored_names:
            picks: Mapping[str, Any] = {}
            if not self._subsets[subset].sample_settings.fields:
                picks = self._settings.beside_tokens_of(self._subsets[subset].catalog.name)
            self._stored_names[subset] = {
                stored: name for name, pick in picks.items() for stored in choices_in(pick)
            }
        return self._stored_names[subset]
