"""Finds in the present shards what the file of `after` has as used."""

from shardmix.catalog.catalog import Catalog
from shardmix.config.settings import Settings
from shardmix.errors import errors_at
from shardmix.mixture.items.used_samples import UsedSamples
from shardmix.mixture.items.used_tokens import UsedTokens
from shardmix.mixture.token_subsets import DocumentViews
from shardmix.mixture.used_file import UsedFile
from shardmix.storage.storage import Storage


class EarlierUse:
    """Gives a subset's used samples or tokens, whichever of the two the earlier run has saved.

    Args:
        file: None for a mix without `after`, of which nothing is used.
        views: Translate between the documents and the tokens of token files.

    Attributes:
        tokens_left_out: By subset, the tokens that count as used, but were not delivered.
    """

    def __init__(self, file: UsedFile | None, views: DocumentViews) -> None:
        self._file = file
        self._views = views
        self.tokens_left_out = dict(file.run.tokens_left_out) if file else {}

    def samples_in(self, catalog: Catalog, settings: Settings) -> UsedSamples | None:
        """Return a subset's used samples, or None if the file lacks the subset."""
        saved = self._file.used_of(catalog.name) if self._file else None
        if not (self._file and saved):
            return None
        expand = settings.subsets[catalog.name].expand
        with errors_at(self._file.description):
            if isinstance(saved, UsedSamples):
                return saved.in_catalog(catalog, expand)
            storage = Storage(catalog.storage_options, settings)
            used, left_out = saved.as_documents(catalog, expand, storage)
        if left_out:
            earlier = self._file.run.tokens_left_out.get(catalog.name, 0)
            self.tokens_left_out[catalog.name] = earlier + left_out
        return used

    def tokens_in(self, stretches: Catalog, settings: Settings) -> UsedTokens | None:
        """Do the same for a catalog of stretches."""
        saved = self._file.used_of(stretches.name) if self._file else None
        if not (self._file and saved):
            return None
        with errors_at(self._file.description):
            if isinstance(saved, UsedTokens):
                return saved.in_catalog(stretches)
            documents = self._views.of(stretches, settings)
            storage = Storage(stretches.storage_options, settings)
            used = saved.in_catalog(documents, expand=None)
            return UsedTokens.of_documents(used, documents, stretches, storage)
