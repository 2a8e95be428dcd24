"""From a document's field to its token ids: by a tokenizer, or as they are stored."""

import contextlib
import functools
import multiprocessing
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmix.catalog.selecting.tokens import fingerprints
from shardmix.catalog.selecting.tokens.loading import load_tokenizer
from shardmix.catalog.selecting.tokens.stored import (
    Document,
    LabelledIds,
    stored_ids,
    with_labels_of_text,
    with_stored_labels,
)
from shardmix.config.lengths import Pack
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.storage.storage import digest
from shardmix.util.text import describe_error, first_few, printable

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_SURROGATE = re.compile(
    "[\ud800-\udfff]"
)  # JSON can hold one, as in a text that was cut inside an emoji
# It is long, so that it shows where a function cuts off.
_PROBE = "The quick brown fox, née Füchsin, jumps over 13 dogs.\n\tdef f(x): return x" * 500
_LAST_TOKENS, _LAST_CHARACTERS = (
    4,
    64,
)  # in which an end token before trailing whitespace is looked for
_loading_raw = threading.Lock()  # subsets are opened side by side, and one load serves them all


class Tokenizer:
    """What `pack` makes of its field. Lengths are counted and rows are filled by this one function.

    A document gets the start and end tokens that it does not have already. A `raw` tokenizer adds them regardless, and
    keeps stored padding, as the setting `raw_lengths` asks.
    """

    def __init__(self, pack: Pack, raw: bool) -> None:
        self._pack, self.is_raw = pack, raw
        self._function: Callable[[str], Any] | None = None
        self._backend: Any = None  # of Hugging Face's tokenizers
        self._splits_special_tokens = False
        self._opening: list[int] = []  # the tokens before a document
        suffix: list[int] = []
        given, end = pack.tokenizer, pack.end_token
        if (
            isinstance(given, str)
            or hasattr(given, "encode_batch")
            or hasattr(given, "backend_tokenizer")
        ):
            self._backend, saved_end, self._splits_special_tokens = load_tokenizer(given, raw)
            self._backend.encode_special_tokens = self._splits_special_tokens
            _refuse_dropout(self._backend)
            end = _end_id(self._backend, saved_end if end is None else end)
            self._opening, suffix = _tokens_around_a_text(self._backend)
        elif given is not None:
            self._function = given
        if isinstance(end, str):
            raise ConfigError("pack.end_token must be an id, since the tokenizer is a function")
        self.padding, self._end = end or 0, end
        adds_end = [*self._opening, *suffix][-1:] == [end] if raw else end in suffix
        self._added_end = [] if end is None or adds_end else [end]
        self._closing = suffix + self._added_end  # the tokens after a document
        self.takes_text = given is not None
        self.is_function = self._function is not None
        self._as_raw: Tokenizer | None = None
        self.fingerprint = (
            self._raw_fingerprint() if raw else self._behaviour
        )  # in the name of its counts

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._backend is not None:  # the library leaves this out of its pickles
            self._backend.encode_special_tokens = self._splits_special_tokens

    @property
    def runs_in_parallel(self) -> bool:
        """Whether it uses all cores. Its threads do not survive a fork, and workers are parallel already."""
        return self._backend is not None and not multiprocessing.parent_process()

    def as_raw(self) -> "Tokenizer | None":
        """Return the raw tokenizer of the same settings, or None if they give none."""
        if self.is_raw:
            return self
        with (
            _loading_raw,
            contextlib.suppress(ConfigError),
        ):  # its files alone may name no end token
            self._as_raw = self._as_raw or Tokenizer(self._pack, raw=True)
        return self._as_raw

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Whether both give the same ids for a document that has no padding, and no start or end token of its own."""
        return self._backend is None or self._behaviour == other._behaviour

    @functools.cached_property
    def _behaviour(self) -> str:
        description: object = None
        if self._backend is not None:
            description = fingerprints.describe_backend(self._backend)
        elif self._function is not None:
            description = fingerprints.describe_function(self._function), self._probe()
        return digest(description, self._opening, self._closing)

    def _raw_fingerprint(self) -> str:
        description: object = None
        if self._backend is not None:
            description = fingerprints.describe_raw_backend(self._backend)
        elif self._function is not None:
            description = fingerprints.source_of(self._function), self._probe()
        return digest(description, self._added_end)

    def _probe(self) -> object:
        [ids] = self.ids([_PROBE])
        return repr(ids) if isinstance(ids, DataError) else ids

    def ids(self, documents: Sequence[Any]) -> list[Any]:
        """Return each document's ids with its start and end tokens, or a `DataError` if it has none.

        A `Document` gives `LabelledIds`.
        """
        if Document not in map(type, documents):
            if self.takes_text:
                return self._of_texts(documents)
            found = list(map(stored_ids, documents))
            return list(map(self._ended, found)) if self._closing else found
        if not self.takes_text:
            return list(map(self._of_stored, documents))
        found = self._of_texts(
            [document.content if type(document) is Document else document for document in documents]
        )
        for place, document in enumerate(documents):
            if type(document) is Document and not isinstance(found[place], DataError):
                found[place] = with_labels_of_text(found[place], document.beside)
        return found

    def _of_stored(self, document: Any) -> Any:
        if type(document) is not Document:
            return self._ended(stored_ids(document))
        ids = stored_ids(document.content)
        if isinstance(ids, DataError):
            return ids
        return self._ended(with_stored_labels(ids, document.beside, keeps_padding=self.is_raw))

    def _ended(self, stored: Any) -> Any:
        """Add the end token to stored ids that lack it."""
        if not self._closing or isinstance(stored, DataError):
            return stored
        is_labelled = type(stored) is LabelledIds
        ids = stored.ids if is_labelled else stored
        if len(ids) and ids[-1] == self._end and not self.is_raw:
            return stored
        return stored.followed_by(self._closing) if is_labelled else np.append(ids, self._closing)

    def _of_texts(self, values: Sequence[Any]) -> list[Any]:
        found = list(map(_text, values))
        places = [place for place, text in enumerate(found) if type(text) is str]
        for place, ids in zip(places, self._encoded([found[place] for place in places])):
            found[place] = ids if isinstance(ids, DataError) else self._framed(found[place], ids)
        return found

    def _framed(self, text: str, ids: list[int]) -> list[int]:
        """Put the start and end tokens around a text's ids, in place."""
        opening, closing = self._opening, self._closing
        if ids and not self.is_raw:
            if opening and ids[0] == opening[0]:
                opening = []
            ends_in_whitespace = text[-1:].isspace() and self._end in ids[-_LAST_TOKENS:]
            last = (
                self._end
                if ends_in_whitespace and self._ends_with_end_token(text.rstrip())
                else ids[-1]
            )
            if last in closing:
                closing = [token for token in closing if token != last]
        if opening:
            ids[:0] = opening
        ids += closing
        return ids

    def _ends_with_end_token(self, text: str) -> bool:
        """Many chat templates put a line break after the last turn's end token, so the last id does not tell."""
        [last_ids] = self._encoded([text[-_LAST_CHARACTERS:]])
        return not isinstance(last_ids, DataError) and last_ids[-1:] == [self._end]

    def _encoded(self, texts: list[str]) -> list[Any]:
        if self._function is not None:
            return list(map(self._by_function, texts))
        if not self.runs_in_parallel:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        try:
            return [
                encoding.ids
                for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)
            ]
        except Exception as error:  # the library raises no narrower kind
            if len(texts) > 1:
                return [self._encoded([text])[0] for text in texts]
            if half := _SURROGATE.search(texts[0]):
                return [
                    DataError(f"it is not Unicode, since U+{ord(half[0]):X} is half of a character")
                ]
            return [DataError(f"it cannot be tokenized ({describe_error(error)})")]

    def _by_function(self, text: str) -> list[int] | DataError:
        assert self._function is not None
        try:
            ids = np.asarray(self._function(text))
        except Exception as error:  # of whatever kind, it marks the sample as damaged
            return DataError(f"it cannot be tokenized ({describe_error(error)})")
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ConfigError(
                "pack.tokenizer must be a function from a text to a list of token ids"
            )
        return ids.tolist()


def tokenizer_of(settings: Settings) -> Tokenizer | None:
    """None unless tokens are packed."""
    return Tokenizer(settings.token_pack, settings.raw_lengths) if settings.token_pack else None


def _text(value: Any) -> Any:
    try:
        text = value.decode("utf-8-sig") if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return DataError("it is not UTF-8")
    if isinstance(text, list) and text and not isinstance(text[0], int):
        return DataError(
            "it is no text, but a list. Store each chat as one text, as apply_chat_template renders it"
        )
    if isinstance(text, list | memoryview):
        return DataError(
            "it is no text, but a list. If that has token ids, leave out pack.tokenizer"
        )
    return text if type(text) is str else DataError(f"it is no text, but a {type(value).__name__}")


def _tokens_around_a_text(backend: Any) -> tuple[list[int], list[int]]:
    """Return the ids that a tokenizer's template puts before a text, and those that it puts after it."""
    mark = 2**32 - 1
    text = backend.encode("", add_special_tokens=False)
    text.pad(1, pad_id=mark)
    ids = backend.post_process(text).ids
    place = ids.index(mark)
    return ids[:place], ids[place + 1 :]


def _refuse_dropout(backend: Any) -> None:
    if getattr(backend.model, "dropout", None):
        raise ConfigError(
            "pack.tokenizer has BPE dropout, so a text has no one length to plan with. Set its model.dropout to None"
        )


def _end_id(backend: Any, end: int | str | None) -> int:
    if isinstance(end, int):
        if end >= 2**32 or backend.id_to_token(end) is None:
            raise ConfigError(f"pack.end_token: the tokenizer has no token with the id {end}")
        return end
    special = [token.content for token in backend.get_added_tokens_decoder().values()]
    for token in _USUAL_END_TOKENS if end is None else [end]:
        if (found := backend.token_to_id(token)) is not None and (
            end is not None or token in special
        ):
            return found
    problem = (
        "does not say which token ends a document"
        if end is None
        else f"has no token {printable(end)!r}"
    )
    raise ConfigError(
        f"pack: the tokenizer {problem}. Set end_token. Its special tokens are: {first_few(special, 10)}"
    )
