"""Reads from the settings where a subset's lengths come from."""

import itertools
import json
from typing import NamedTuple

from shardmix.catalog.selecting.lengths.measures import FieldLength, TokenCount
from shardmix.catalog.selecting.lengths.of_clips import (
    CappedLength,
    SpanLengths,
    StoredSpan,
    clip_length_of,
)
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer, Tokenizers
from shardmix.catalog.selecting.values import SampleValue, value_at
from shardmix.catalog.selecting.values.functions import FunctionName
from shardmix.catalog.selecting.values.headers import HeaderValue, may_name_header
from shardmix.config.lengths import INPUT_IDS
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.errors import ConfigError
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import digest
from shardmix.util.text import printable

RAW = "raw"  # the edition of the lengths that `raw_lengths` asks for

# The extensions of the files whose length is measured. Any other file holds it as a number.
# For the first of these sets the raw length is the exact one, so both share a cache key.
_RAW_IS_EXACT = frozenset({"npy", "flac", "aif", "aiff", "au", "sph"})
_RAW_MAY_DIFFER = frozenset(
    {"wav", "mp3", "ogg", "oga", "opus", "m4a", "mp4", "aac", "webm", "mka", "wma", "amr"}
    | {"mov", "m4v", "mkv", "avi", "flv", "wmv", "mpg", "mpeg", "ts", "ogv"}
)


class LengthSource(NamedTuple):
    """Where the lengths of one subset of the config come from.

    Attributes:
        name: The field or value that the settings name, for messages.
        choices: The stored fields or values, best first, by their join or None for the subset.
        tokenizer: Is set if the lengths are token counts.
        beside: By join again, the choices for each kind of labels or mask.
        edition: Empty, or `RAW`, or a digest that sets new counts apart from stale ones of a
            function with the same fingerprint.
        is_function: Whether the name is that of a function in the subset's `values`.
        of_clip: Where the lengths of clips or entries are stored, or the clips' fixed length.
    """

    name: str
    choices: dict[str | None, list[str]]
    tokenizer: Tokenizer | None
    beside: dict[str | None, dict[str, list[str]]]
    edition: str
    is_function: bool = False
    of_clip: StoredSpan | float | None = None

    @classmethod
    def of(cls, settings: Settings, subset: str, tokenizers: Tokenizers) -> "LengthSource | None":
        """Return a subset's source of lengths, or None if the settings ask for no lengths."""
        name = settings.length_of(subset)
        if not name:
            return None
        edition = RAW if settings.raw_lengths else ""
        if name in settings.subsets[subset].values and not settings.packs_tokens:
            return cls(name, {None: [name]}, None, {None: {}}, edition, is_function=True)
        pick = settings.listed_fields_of(subset).get(name, name)
        if settings.packs_tokens:
            pick = settings.document_pick_of(subset)
        source_of = settings.subsets[subset].source_of
        of_clip = None if settings.packs_tokens else clip_length_of(settings, subset, name)
        if isinstance(of_clip, StoredSpan):
            join, span = of_clip.in_its_shards(settings.subsets[subset])
            return cls(name, {join: [span.path]}, None, {join: {}}, edition, of_clip=span)

        choices: dict[str | None, list[str]] = {}
        sources = map(source_of, choices_in(pick))
        for join, run in itertools.groupby(sources, key=lambda source: source[0]):
            if join in choices:
                raise ConfigError(
                    f"subset {printable(subset)!r}: fields.{printable(name)} gives the length, so "
                    "list its choices from the same shards next to each other"
                )
            choices[join] = [choice for _, choice in run]

        beside: dict[str | None, dict[str, list[str]]] = {join: {} for join in choices}
        for kind, pick in settings.beside_tokens_of(subset).items():
            for join, choice in map(source_of, choices_in(pick)):
                beside.setdefault(join, {}).setdefault(kind, []).append(choice)
        return cls(name, choices, tokenizers.of(settings, subset), beside, edition, of_clip=of_clip)

    @property
    def is_by_entry(self) -> bool:
        """Whether each entry of a sample may store a length of its own."""
        return isinstance(self.of_clip, StoredSpan)

    def in_edition(self, edition: str) -> "LengthSource":
        """Return the source of the same lengths in another edition, which must exist."""
        tokenizer = self.tokenizer
        if tokenizer and edition == RAW:
            tokenizer = tokenizer.as_raw()
        return self._replace(tokenizer=tokenizer, edition=edition)

    def as_raw(self) -> "LengthSource | None":
        """Return the source that `raw_lengths` would give, or None if that would be refused."""
        if self.tokenizer and not self.tokenizer.as_raw():
            return None
        return self.in_edition(RAW)

    def is_listed_by(self, shard_format: ShardFormat) -> bool:
        """Tell whether the subset's own shards list these lengths, so that none are gathered."""
        is_of_ids = self.choices == {None: [INPUT_IDS]} and not self.is_function
        return shard_format.lists_lengths and is_of_ids

    def value(self, join: str | None, shard_format: ShardFormat) -> SampleValue:
        """Return the value that gives the lengths in the subset's own shards, or in a join's.

        Indexes and states hold its cache key, so the key's form must not change.
        """
        if self.is_function:
            return FunctionName(self.name)
        if isinstance(self.of_clip, StoredSpan):
            return SpanLengths(self.of_clip)
        if self.of_clip:
            return CappedLength(self._replace(of_clip=None).value(join, shard_format), self.of_clip)
        choices = self.choices[join]
        is_raw = self.edition == RAW
        has_fallback = len(self.choices) > 1
        if self.tokenizer:
            beside = {} if is_raw else self.beside[join]
            key = f"__tokens__={json.dumps([*choices, self.tokenizer.fingerprint])}"
            if not is_raw:
                key += f" exact {digest(beside, self.edition)}"
            return TokenCount(
                key, choices, has_fallback=has_fallback, tokenizer=self.tokenizer, beside=beside
            )

        are_files = shard_format.fields_are_files
        extensions = {choice.rpartition(".")[2].lower() for choice in choices}
        if are_files and len(choices) == 1 and not extensions <= _RAW_IS_EXACT | _RAW_MAY_DIFFER:
            return value_at(choices[0])
        key = f"__length__={json.dumps(choices)}"
        if not (is_raw or (are_files and extensions <= _RAW_IS_EXACT)):
            key += " exact"
        length = FieldLength(key, choices, has_fallback=has_fallback, setting=self.name, raw=is_raw)
        return HeaderValue(choices, otherwise=length) if may_name_header(choices) else length
