"""Turns a document's field into token ids, by tokenizing a text or by reading stored ids."""

import contextlib
import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardmix.catalog.selecting.tokens import fingerprints
from shardmix.catalog.selecting.tokens.loading import (
    LoadedTokenizer,
    cannot_tokenize,
    encode_each,
    is_hugging_face,
    load_tokenizer,
)
from shardmix.catalog.selecting.tokens.stored import (
    Document,
    LabelledIds,
    empty_mask_error,
    stored_ids,
    with_labels_of_text,
    with_stored_labels,
)
from shardmix.config.lengths import Pack, PackOfTokenFiles
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.storage.storage import digest
from shardmix.util.extras import require_extra
from shardmix.util.text import first_few, printable
from shardmix.util.text_fields import decode_text

if TYPE_CHECKING:
    from shardmix.catalog.selecting.tokens.chat import ChatEncoder

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# A function's ids for this text are in its fingerprint. It is long, so that truncation shows.
_PROBE = "The quick brown fox, née Füchsin, jumps over 13 dogs.\n\tdef f(x): return x" * 500
# How far from its end a text is searched for an end token that whitespace follows.
_LAST_TOKENS = 4
_LAST_CHARACTERS = 64
_KEYS_WITHOUT_EFFECT_ON_IDS = ("field", "ignore", "too_long", "fit", "isolate", "multiple")
_loading = threading.Lock()  # subsets are opened in parallel, and one load serves them all


class Tokenizer:
    """Gives the token ids that `pack` takes from a document, both to count them and to fill rows.

    A document gets the start and end tokens that it does not have already.

    Args:
        pack: Names a Hugging Face tokenizer, a function, or neither if the ids are stored.
        raw: Add start and end tokens regardless, and keep stored padding, as `raw_lengths` asks.
        load: Loads a Hugging Face tokenizer, as `load_tokenizer` does.

    Attributes:
        fingerprint: Identifies its behaviour, in the cache keys of token counts.
        end_token: The id that ends a document, if it is known. It need not be added to any.
        padding: The id that fills the rest of a row.
        vocabulary_size: All stored ids must be below it. It is None for texts, and if not known.
    """

    def __init__(
        self, pack: Pack, raw: bool, load: Callable[[Any, bool], LoadedTokenizer] = load_tokenizer
    ) -> None:
        self._pack = pack
        self.is_raw = raw
        self._as_raw: Tokenizer | None = None
        self._function: Callable[[str], Any] | None = None
        self._backend: Any = None  # a `tokenizers.Tokenizer`
        self._splits_special_tokens = False
        self._prefix: list[int] = []  # the tokens before a document
        template_suffix: list[int] = []

        given = pack.tokenizer
        end = pack.end_token
        if is_hugging_face(given):
            self._backend, saved_end, self._splits_special_tokens, _ = load(given, raw)
            self._backend.encode_special_tokens = self._splits_special_tokens
            _refuse_dropout(self._backend)
            end = _end_id(self._backend, saved_end if end is None else end)
            self._prefix, template_suffix = _template_tokens(self._backend)
        elif pack.chat:
            raise ConfigError(
                "pack.chat needs a pack.tokenizer that is a name on the Hub, a folder or a loaded "
                "tokenizer, since only those tell which tokens a turn has"
            )
        elif given is not None:
            assert callable(given)
            self._function = given
        if isinstance(end, str):
            raise ConfigError("pack.end_token must be an id, since the tokenizer is a function")
        self.end_token = end
        self.padding = end or 0
        self.vocabulary_size: int | None = None
        if not pack.takes_text:  # stored ids are whole, unless the settings name an end token
            if self._backend is not None:
                self.vocabulary_size = max(self._backend.get_vocab().values()) + 1
            self._backend = self._function = None
            self._prefix, template_suffix = [], []
            end = None if pack.end_token is None or isinstance(pack, PackOfTokenFiles) else end

        template = [*self._prefix, *template_suffix]
        template_has_end = template[-1:] == [end] if raw else end in template_suffix
        self._end = end
        self._added_end = [] if end is None or template_has_end else [end]
        self._suffix = template_suffix + self._added_end  # the tokens after a document
        self.takes_text = pack.takes_text
        self.takes_chats = bool(pack.chat)
        self._chats = self._chat_encoder(load(given, raw)) if pack.chat else None
        self.is_function = self._function is not None
        self.fingerprint = self._raw_fingerprint() if raw else self._exact_fingerprint

    def _chat_encoder(self, loaded: LoadedTokenizer) -> "ChatEncoder":
        require_extra("tokenizers", "pack.chat", "jinja2")
        from shardmix.catalog.selecting.tokens.chat import ChatEncoder

        return ChatEncoder(self._pack, loaded, self._prefix, self._suffix)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._backend is not None:  # the library leaves this out of its pickles
            self._backend.encode_special_tokens = self._splits_special_tokens

    @property
    def runs_in_parallel(self) -> bool:
        """Whether it uses all cores, which it does only in the main process.

        The library's threads do not survive a fork, and workers are parallel already.
        """
        return self._backend is not None and not multiprocessing.parent_process()

    def as_raw(self) -> "Tokenizer | None":
        """Return the raw tokenizer of the same settings, or None if they give none."""
        if self.is_raw:
            return self
        if self.takes_chats:
            return None
        # It is refused if the tokenizer's files alone name no end token.
        with _loading, contextlib.suppress(ConfigError):
            self._as_raw = self._as_raw or Tokenizer(self._pack, raw=True)
        return self._as_raw

    def encodes_like(self, other: Self) -> bool:
        """Tell whether both give the same ids for a document without padding or special tokens."""
        return self._backend is None or self._exact_fingerprint == other._exact_fingerprint

    @functools.cached_property
    def _exact_fingerprint(self) -> str:
        description: object = None
        if self._backend is not None:
            description = fingerprints.describe_backend(self._backend)
        elif self._function is not None:
            description = fingerprints.describe_function(self._function), self._probe()
        if self._chats:
            description = description, self._chats.description
        return digest(description, self._prefix, self._suffix)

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
        """Return each document's ids with its start and end tokens, or a `DataError`.

        A `Document` or a chat gives `LabelledIds`, and bare content gives a sequence of integers.
        """
        if self._backend is not None and not self.runs_in_parallel:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if self._chats:
            return self._chats.ids(documents)
        if Document in map(type, documents):
            return self._labelled_ids(documents)
        if self.takes_text:
            return self._tokenize(documents)
        ids = list(map(stored_ids, documents))
        return list(map(self._with_end_token, ids)) if self._suffix else ids

    def problem_with(self, ids: Any) -> str | None:
        """Name the first of some stored ids that is outside a known vocabulary, if any is."""
        size = self.vocabulary_size
        values = np.asarray(ids.ids if type(ids) is LabelledIds else ids)
        if size is None or not len(values) or (values.min() >= 0 and values.max() < size):
            return None
        outside = values[(values < 0) | (values >= size)][0]
        return (
            f"it has the id {outside}, but pack.tokenizer has only the ids 0 to {size - 1}. "
            "Another tokenizer made it, or it is corrupt or read with the wrong dtype"
        )

    def _labelled_ids(self, documents: Sequence[Any]) -> list[Any]:
        """Do what `ids` does, where some of the documents have labels or masks."""
        if not self.takes_text:
            return list(map(self._read_stored, documents))
        texts = [item.content if type(item) is Document else item for item in documents]
        ids = self._tokenize(texts)
        for index, document in enumerate(documents):
            if type(document) is Document and not isinstance(ids[index], DataError):
                ids[index] = with_labels_of_text(ids[index], document.beside)
        return ids

    def _read_stored(self, document: Any) -> Any:
        if type(document) is not Document:
            return self._with_end_token(stored_ids(document))
        ids = stored_ids(document.content)
        if isinstance(ids, DataError):
            return ids
        if error := empty_mask_error(document.beside):
            return error
        labelled = with_stored_labels(ids, document.beside, keeps_padding=self.is_raw)
        return self._with_end_token(labelled)

    def _with_end_token(self, stored: Any) -> Any:
        """Add the end token to stored ids that lack it."""
        if not self._suffix or isinstance(stored, DataError):
            return stored
        is_labelled = type(stored) is LabelledIds
        ids = stored.ids if is_labelled else stored
        if len(ids) and ids[-1] == self._end and not self.is_raw:
            return stored
        return stored.followed_by(self._suffix) if is_labelled else np.append(ids, self._suffix)

    def _tokenize(self, values: Sequence[Any]) -> list[Any]:
        results = list(map(_as_text, values))
        indices = [index for index, text in enumerate(results) if type(text) is str]
        texts = [results[index] for index in indices]
        for index, text, ids in zip(indices, texts, self._encode(texts)):
            if not isinstance(ids, DataError):
                self._add_special_tokens(text, ids)
            results[index] = ids
        return results

    def _add_special_tokens(self, text: str, ids: list[int]) -> None:
        """Put the start and end tokens around a text's ids, in place, unless it has them."""
        prefix = self._prefix
        suffix = self._suffix
        if ids and not self.is_raw:
            if prefix and ids[0] == prefix[0]:
                prefix = []
            last: int | None = ids[-1]
            may_hide_end_token = text[-1:].isspace() and self._end in ids[-_LAST_TOKENS:]
            if may_hide_end_token and self._ends_with_end_token(text.rstrip()):
                last = self._end  # many chat templates put a line break after it
            if last in suffix:
                suffix = [token for token in suffix if token != last]
        if prefix:
            ids[:0] = prefix
        ids += suffix

    def _ends_with_end_token(self, text: str) -> bool:
        [ids] = self._encode([text[-_LAST_CHARACTERS:]])
        return not isinstance(ids, DataError) and ids[-1:] == [self._end]

    def _encode(self, texts: list[str]) -> list[Any]:
        """Return each text's ids without start and end tokens, or a `DataError`."""
        if self._function is not None:
            return list(map(self._encode_by_function, texts))
        encodings = encode_each(self._backend.encode_batch_fast, texts)
        return [found if isinstance(found, DataError) else found.ids for found in encodings]

    def _encode_by_function(self, text: str) -> list[int] | DataError:
        assert self._function is not None
        try:
            ids = np.asarray(self._function(text))
        except Exception as error:  # of whatever kind, it marks the sample as corrupt
            return cannot_tokenize(error)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ConfigError(
                "pack.tokenizer must be a function from a text to a list of token ids"
            )
        return ids.tolist()


class Tokenizers:
    """The `Tokenizer` of each subset. Subsets that would get the same ids share one.

    Several threads may use it at once.
    """

    def __init__(self, settings: Settings) -> None:
        """Load all that the settings name, so that a mistake shows before any shard is read."""
        self._loaded: dict[tuple[Any, bool], LoadedTokenizer] = {}
        self._made: dict[Pack, Tokenizer] = {}
        for name in settings.subsets:
            self.of(settings, name)

    def of(self, settings: Settings, name: str) -> Tokenizer | None:
        """Return a subset's tokenizer, or None if the settings pack no tokens."""
        pack = settings.token_pack_of(name)
        if pack is None:
            return None
        if not pack.chat:  # what a chat gives depends on nearly all keys
            pack = pack.model_copy(update=dict.fromkeys(_KEYS_WITHOUT_EFFECT_ON_IDS))
        with _loading:
            if pack not in self._made:
                self._made[pack] = Tokenizer(pack, settings.raw_lengths, self._load)
            return self._made[pack]

    def _load(self, given: Any, raw: bool) -> LoadedTokenizer:
        if (given, raw) not in self._loaded:
            self._loaded[given, raw] = load_tokenizer(given, raw)
        return self._loaded[given, raw]


def _as_text(value: Any) -> Any:
    """Return a field's value as a `str`, or a `DataError`."""
    if type(value) is str:
        return value
    if isinstance(value, bytes):
        try:
            return decode_text(value)
        except UnicodeDecodeError:
            return DataError("it is not UTF-8")
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return DataError("it is a list, not a text. If it is a chat, name it in pack.chat")
    if isinstance(value, list | memoryview):
        return DataError(
            "it is a list, but the subset's first sample has a text. Make texts and stored ids "
            "two subsets"
        )
    return DataError(f"it has the type {type(value).__name__}, and is not a text")


def _template_tokens(backend: Any) -> tuple[list[int], list[int]]:
    """Return the ids that a tokenizer's template puts before a text, and those after it."""
    placeholder = 2**32 - 1
    text = backend.encode("", add_special_tokens=False)
    text.pad(1, pad_id=placeholder)
    ids = backend.post_process(text).ids
    position = ids.index(placeholder)
    return ids[:position], ids[position + 1 :]


def _refuse_dropout(backend: Any) -> None:
    if getattr(backend.model, "dropout", None):
        raise ConfigError(
            "pack.tokenizer has BPE dropout, so a text has no fixed length to plan with. Set its "
            "model.dropout to None"
        )


def _end_id(backend: Any, end: int | str | None) -> int:
    """Return the id of the end token. If none is given, look for one of the usual ones."""
    if isinstance(end, int):
        if end >= 2**32 or backend.id_to_token(end) is None:
            raise ConfigError(f"pack.end_token: the tokenizer has no token with the id {end}")
        return end
    special = [token.content for token in backend.get_added_tokens_decoder().values()]
    if end is None:
        candidates = [token for token in _USUAL_END_TOKENS if token in special]
        problem = "does not say which token ends a document"
    else:
        candidates = [end]
        problem = f"has no token {printable(end)!r}"
    for token in candidates:
        if (token_id := backend.token_to_id(token)) is not None:
            return token_id
    raise ConfigError(
        f"pack: the tokenizer {problem}. Set end_token. Its special tokens are: "
        f"{first_few(special, 10)}"
    )
