"""Tokenizes texts, and finds the tokens that some of their characters have become.

The library's offsets slow it down by a quarter. Most tokenizers' tokens simply spell the text, so
their lengths give the same. That is checked for each text, and any other gets the library's.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardmix.catalog.selecting.tokens.chat.template import Span
from shardmix.catalog.selecting.tokens.loading import encode_each
from shardmix.errors import DataError

# A byte-level vocabulary writes these bytes as themselves, and the others as U+0100 and onwards.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN_BYTES = dict(enumerate(sorted(set(range(256)).difference(_VISIBLE_BYTES)), 0x100))
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # of SentencePiece, which writes a space as U+2581


class Tokens(NamedTuple):
    """A text's ids, and for each of its spans the run of tokens that overlap it."""

    ids: list[int]
    runs: list[Span]


class SpanEncoder:
    """Encodes texts without start and end tokens. Several threads may use it at once.

    Args:
        backend: A `tokenizers.Tokenizer`.
        special_token: One of its special tokens, after which some tokenizers add a space.
    """

    def __init__(self, backend: Any, special_token: str) -> None:
        self._backend = backend
        self._spellings: _Spellings | None = None
        probe = f"Yes{special_token}no and why\n"
        [encoding] = encode_each(backend.encode_batch_fast, [probe])
        for is_byte_level in (True, False):
            spellings = _Spellings(backend, is_byte_level)
            if not isinstance(encoding, DataError) and spellings.ends_in(probe, encoding.ids):
                self._spellings = spellings

    def encode(self, texts: list[str], spans: Sequence[list[Span]]) -> list[Tokens | DataError]:
        """Return the tokens of each text, given its spans."""
        results: list[Any] = [None] * len(texts)
        if self._spellings is not None:
            for index, encoding in enumerate(encode_each(self._backend.encode_batch_fast, texts)):
                if isinstance(encoding, DataError):
                    continue
                ids = encoding.ids
                if ends := self._spellings.ends_in(texts[index], ids):
                    results[index] = Tokens(ids, _runs_by_ends(texts[index], ends, spans[index]))
        if others := [index for index, result in enumerate(results) if result is None]:
            encodings = encode_each(self._backend.encode_batch, [texts[index] for index in others])
            for index, encoding in zip(others, encodings):
                is_error = isinstance(encoding, DataError)
                results[index] = encoding if is_error else _by_offsets(encoding, spans[index])
        return results


class _Spellings(dict[int, bytes]):
    """The bytes of each token that has occurred so far."""

    def __init__(self, backend: Any, is_byte_level: bool) -> None:
        added = backend.get_added_tokens_decoder()
        super().__init__({number: token.content.encode() for number, token in added.items()})
        self._backend = backend
        self._is_byte_level = is_byte_level

    def __missing__(self, number: int) -> bytes:
        token = self._backend.id_to_token(number)
        if self._is_byte_level:
            spelling = token.translate(_HIDDEN_BYTES).encode("latin-1", "replace")
        elif byte := _BYTE_TOKEN.fullmatch(token):
            spelling = bytes.fromhex(byte[1])
        else:
            spelling = token.replace("\u2581", " ").encode()
        self[number] = spelling
        return spelling

    def ends_in(self, text: str, ids: list[int]) -> list[int] | None:
        """Return the byte at which each token ends, or None if they do not spell the text."""
        spellings = list(map(self.__getitem__, ids))
        if b"".join(spellings) != text.encode():
            return None
        return list(itertools.accumulate(map(len, spellings)))


def _runs_by_ends(text: str, ends: list[int], spans: list[Span]) -> list[Span]:
    if not text.isascii():
        bounds = sorted({0, *itertools.chain(*spans)})
        sizes = (len(text[start:stop].encode()) for start, stop in itertools.pairwise(bounds))
        byte_at = dict(zip(bounds, itertools.accumulate(sizes, initial=0)))
        spans = [(byte_at[start], byte_at[stop]) for start, stop in spans]
    return [
        (bisect.bisect_right(ends, start), bisect.bisect_left(ends, stop) + 1 if stop else 0)
        for start, stop in spans
    ]


def _by_offsets(encoding: Any, spans: list[Span]) -> Tokens:
    offsets = encoding.offsets
    runs = []
    for start, stop in spans:
        first = bisect.bisect_right(offsets, start, key=lambda token: token[1])
        runs.append((first, bisect.bisect_left(offsets, stop, first, key=lambda token: token[0])))
    return Tokens(encoding.ids, runs)
