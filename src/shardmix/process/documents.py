"""Finds each sample's document for `pack`, with the labels and masks beside it."""

from collections.abc import Mapping
from typing import Any

from shardmix.catalog.selecting.tokens.stored import document_of
from shardmix.config.subset import choices_in
from shardmix.mixture.mixture import Mixture
from shardmix.process.collate import Sample
from shardmix.read.raw_batch import RawBatch


class Documents:
    """Makes what `Tokenizer.ids` takes. Subsets are given by their numbers in the mixture."""

    def __init__(self, mixture: Mixture) -> None:
        settings, pack = mixture.settings, mixture.settings.token_pack
        assert pack is not None
        self._field, self._is_text, self._beside = (
            pack.document_field,
            pack.tokenizer is not None,
            pack.beside_tokens,
        )
        self._beside_names = frozenset(self._beside)
        self._settings, self._subsets = settings, mixture.subsets
        self._stored_names: dict[int, dict[str, str]] = {}

    def in_columns(self, raw: RawBatch, columns: Mapping[str, list[Any]]) -> list[Any]:
        """Return the documents of a batch that nothing decodes or transforms, from its values by field."""
        contents = columns.get(self._field) or [None] * len(raw.keys)
        names = {column.name for column in raw.columns} & self._beside_names
        if not names:
            return contents
        present = [name for name in self._beside if name in names]
        return [
            document_of(content, dict(zip(present, beside)), self._is_text)
            for content, *beside in zip(contents, *(columns[name] for name in present))
        ]

    def before_transform(self, subset: int, sample: Sample) -> Sample:
        """Return a sample without the labels and masks that only `pack` has asked for, where it lacks them."""
        if not self._subsets[subset].sample_settings.fields:
            return sample
        unasked = (
            self._beside_names
            - self._settings.listed_fields_of(self._subsets[subset].catalog.name).keys()
        )
        return {
            name: value
            for name, value in sample.items()
            if value is not None or name not in unasked
        }

    def of_sample(self, subset: int, sample: Sample) -> Any:
        """Return the document of a sample that has been decoded and transformed."""
        beside = {name: sample[name] for name in self._beside if name in sample}
        for stored, name in self._stored_names_in(subset).items():
            if stored in sample:
                beside.setdefault(name, sample[stored])
        return document_of(sample.get(self._field), beside, self._is_text)

    def _stored_names_in(self, subset: int) -> dict[str, str]:
        """Map the names that labels and masks keep where all fields are read, such as labels.npy, to their roles."""
        if subset not in self._stored_names:
            reads_all = not self._subsets[subset].sample_settings.fields
            beside = (
                self._settings.beside_tokens_of(self._subsets[subset].catalog.name)
                if reads_all
                else {}
            )
            self._stored_names[subset] = {
                stored: name for name, pick in beside.items() for stored in choices_in(pick)
            }
        return self._stored_names[subset]
