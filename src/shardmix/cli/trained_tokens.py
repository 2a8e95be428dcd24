"""Shows a sample with its trained tokens marked, for ``run --preview`` and ``check``."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.selecting.lengths import LengthSource
from shardmix.catalog.selecting.lengths.measures import TokenCount
from shardmix.catalog.selecting.tokens.loading import is_hugging_face, load_tokenizer
from shardmix.catalog.selecting.tokens.stored import LabelledIds
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizers
from shardmix.catalog.shard_start import read_start
from shardmix.config.lengths import IGNORED_LABEL, INPUT_IDS, LABELS, Pack
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, StorageError
from shardmix.formats.base import row_key_prefix
from shardmix.formats.registry import FORMATS
from shardmix.report.check import CheckJob
from shardmix.storage.storage import Storage
from shardmix.util.arrays import runs
from shardmix.util.text import printable

_OPEN, _CLOSE = "⟦", "⟧"
_ORIGINS = ("__subset__", "__key__")
_ARRAYS = (INPUT_IDS, LABELS, "sequence_ids")
_MOST_SUBSETS = 8
_MOST_RUNS = 12  # of trained or of untrained tokens, in one sample
_MOST_CHARACTERS = 400  # of one run
_LOOKED_AT = 16  # samples, until one has trained tokens


class MarkedSample(NamedTuple):
    """A document whose `text` has the trained tokens in brackets, and is safe for a terminal."""

    subset: str
    key: str
    tokens: int
    trained: int
    text: str

    def __str__(self) -> str:
        title = (
            f"Subset {printable(self.subset)!r}, sample {printable(self.key)!r}: {self.trained:,} "
            f"of {self.tokens:,} tokens are trained on, {_OPEN}in these brackets{_CLOSE}"
        )
        # With the margin, no line of a sample can pass for the command's own.
        return "\n  | ".join([title, *self.text.removesuffix("\n").split("\n")])


class BatchMarker:
    """Collects a sample of each of the first few subsets, from batches of packed tokens."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._documents: dict[str, tuple[str, LabelledIds]] = {}  # each subset's key and tokens

    def add(self, batch: Any) -> None:
        """Take the first piece of each row whose subset is new."""
        if not isinstance(batch, Mapping) or not batch.keys() >= {*_ARRAYS, *_ORIGINS}:
            raise ConfigError(
                f"--preview needs batches with {', '.join([*_ORIGINS, *_ARRAYS])}. Have collate "
                "keep those, or remove collate from the config"
            )
        for row, (subset, keys) in enumerate(zip(*(batch[name] for name in _ORIGINS))):
            if keys and subset not in self._documents and len(self._documents) < _MOST_SUBSETS:
                ids, labels, sequences = (np.asarray(batch[name][row]) for name in _ARRAYS)
                self._documents[subset] = keys[0], LabelledIds(ids, labels)[sequences == 0]

    def samples(self) -> list[MarkedSample]:
        """Return the samples that have been collected."""
        samples = []
        for subset, (key, document) in self._documents.items():
            # A batch names a value of `split_by` after its subset.
            name = max(filter(subset.startswith, self._settings.subsets), key=len)
            samples.append(_marked_sample(subset, key, document, self._settings.pack_of(name)))
        return samples


def marked_samples_in_shards(jobs: Sequence[CheckJob], decode: bool) -> list[MarkedSample]:
    """Return the first sample that has labels, of each of the first few subsets that may have any.

    Args:
        jobs: Those of ``shardmix check``.
        decode: Whether a tokenizer may be loaded only to show stored ids as text.
    """
    samples = []
    tried = 0
    for name, group in itertools.groupby(jobs, lambda job: job.subset):
        filled = [job for job in group if job.samples]
        pack = filled[0].settings.token_pack_of(name) if filled else None
        if pack is None or tried == _MOST_SUBSETS:
            continue
        if pack.chat or (not pack.takes_text and (decode or pack.tokenizer is None)):
            tried += 1
            with contextlib.suppress(DataError, StorageError):  # the check itself reports those
                if found := _first_labelled(filled):
                    samples.append(_marked_sample(name, *found, pack))
    return samples


def _first_labelled(jobs: list[CheckJob]) -> tuple[str, LabelledIds] | None:
    """Return the key and the tokens of a sample with labels, from the start of a subset."""
    name, settings = jobs[0].subset, jobs[0].settings
    lengths = jobs[0].lengths or LengthSource.of(settings, name, Tokenizers(settings))
    assert lengths is not None
    job = next((job for job in jobs if job.join in lengths.choices), None)
    if job is None:
        return None
    shard_format = FORMATS[job.format]
    counter = lengths.value(job.join, shard_format)
    if not isinstance(counter, TokenCount):
        return None
    source = settings.subsets[name].joined(job.join) if job.join else settings.subsets[name]
    storage = Storage(source.storage_options, settings)
    pick = functools.partial(counter.fields, shard_format=shard_format)
    with contextlib.closing(read_start(shard_format, storage, job.url, pick)) as samples:
        for index, (key, fields) in itertools.islice(samples, _LOOKED_AT):
            document = counter.ids_of(fields, shard_format, storage.limits)
            if isinstance(document, LabelledIds) and len(document):
                numbered_key = f"{row_key_prefix(job.url)}{index}"
                return str(key) if shard_format.stores_keys else numbered_key, document
    return None


def _marked_sample(subset: str, key: str, document: LabelledIds, pack: Pack | None) -> MarkedSample:
    is_trained = document.labels != IGNORED_LABEL
    is_trained[:1] = False  # as in every piece of a row
    text = _marked(document.ids, is_trained, _decoder(pack and pack.tokenizer))
    return MarkedSample(subset, key, len(document), int(is_trained.sum()), text)


@functools.lru_cache(1)
def _decoder(tokenizer: Any) -> Callable[[list[int]], str]:
    if not is_hugging_face(tokenizer):
        return lambda ids: f" {' '.join(map(str, ids))} "
    backend = load_tokenizer(tokenizer, raw=False).backend
    return functools.partial(backend.decode, skip_special_tokens=False)


def _marked(ids: Any, is_trained: Any, decode: Callable[[list[int]], str]) -> str:
    """Return the text of some tokens, with the middle left out where it is long."""
    texts = []
    for first, length in zip(*runs(is_trained)):
        text = _safe(decode(ids[first : first + length].tolist()))
        if is_trained[first]:  # the bracket comes before a last line break
            text = _OPEN + text.removesuffix("\n") + _CLOSE + "\n" * text.endswith("\n")
        texts.append(text)
    if len(texts) > _MOST_RUNS:
        texts[_MOST_RUNS // 2 : -_MOST_RUNS // 2] = [" [...] "]
    return "".join(texts)


def _safe(text: str) -> str:
    """Escape control characters and our brackets. A line break is shown, and also made."""
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS // 2]} [...] {text[-_MOST_CHARACTERS // 2 :]}"
    for bracket in (_OPEN, _CLOSE):
        text = text.replace(bracket, ascii(bracket)[1:-1])
    return "\\n\n".join(printable(line, 10 * len(line)) for line in text.split("\n"))
