"""From a document's field to its token ids: by a tokenizer, or as they are stored."""

import contextlib
import inspect
import io
import json
import multiprocessing
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmix.config.lengths import Pack
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError
from shardmix.storage.storage import digest
from shardmix.util.extras import require_extra
from shardmix.util.npy import is_npy
from shardmix.util.text import describe_error, first_few, printable

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold one, as in a text that was cut inside an emoji
_PROBE = "The quick brown fox, née Füchsin, jumps over 13 dogs.\n\tdef f(x): return x"


class Tokenizer:
    """What `pack` makes of its field. Lengths are counted and rows are filled by this one function."""

    def __init__(self, pack: Pack) -> None:
        self._function: Callable[[str], Any] | None = None
        self._backend: Any = None  # of Hugging Face's tokenizers
        given, end = pack.tokenizer, pack.end_token
        if isinstance(given, str) or hasattr(given, "encode_batch") or hasattr(given, "backend_tokenizer"):
            self._backend, own_end = _backend_of(given)
            end = _end_id(self._backend, own_end if end is None else end)
        elif given is not None:
            self._function = given
        if isinstance(end, str):
            raise ConfigError("pack.end_token must be an id, since the tokenizer is a function")
        self.padding = end or 0
        adds_it = self._backend is not None and self._backend.encode("").ids[-1:] == [end]
        self._end = [] if end is None or adds_it else [end]
        self.takes_text = given is not None
        self.fingerprint = digest(self._description(), self._end)

    @property
    def runs_in_parallel(self) -> bool:
        """Whether it uses all cores. Its threads do not survive a fork, and workers are parallel already."""
        return self._backend is not None and not multiprocessing.parent_process()

    def _description(self) -> object:
        """What tells this tokenizer from others, and stays the same in other releases of the library."""
        if self._backend is not None:
            saved = json.loads(self._backend.to_str())
            merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in saved["model"].get("merges") or ()]
            parts = [saved.get(part) for part in ("normalizer", "pre_tokenizer", "post_processor")]
            return sorted(self._backend.get_vocab().items()), merges, json.dumps(parts, sort_keys=True)
        if self._function is None:
            return None
        source = ""
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(self._function)
        [probed] = self.ids([_PROBE * 500])  # long, so that it shows where a function cuts off
        return source, repr(probed) if isinstance(probed, DataError) else np.asarray(probed).tolist()

    def ids(self, values: Sequence[Any]) -> list[Any]:
        """Each document's ids, with the end token, or a `DataError` if it has none."""
        if not self.takes_text:
            found = list(map(_stored_ids, values))
            return [own if not self._end or isinstance(own, DataError) else np.append(own, self._end) for own in found]
        found = list(map(_text, values))
        places = [place for place, text in enumerate(found) if type(text) is str]
        for place, ids in zip(places, self._encoded([found[place] for place in places])):
            found[place] = ids if isinstance(ids, DataError) else ids + self._end
        return found

    def _encoded(self, texts: list[str]) -> list[Any]:
        if self._function:
            return list(map(self._by_function, texts))
        if not self.runs_in_parallel:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        try:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]
        except Exception as error:  # the library raises no narrower kind
            if len(texts) > 1:
                return [self._encoded([text])[0] for text in texts]
            if half := _SURROGATE.search(texts[0]):
                return [DataError(f"it is not Unicode, since U+{ord(half[0]):X} is half of a character")]
            return [DataError(f"it cannot be tokenized ({describe_error(error)})")]

    def _by_function(self, text: str) -> list[int] | DataError:
        assert self._function is not None
        try:
            ids = np.asarray(self._function(text))
        except Exception as error:  # of whatever kind, it marks the sample as damaged
            return DataError(f"it cannot be tokenized ({describe_error(error)})")
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ConfigError("pack.tokenizer must be a function from a text to a list of token ids")
        return ids.tolist()


def tokenizer_of(settings: Settings) -> Tokenizer | None:
    """None unless tokens are packed."""
    return Tokenizer(settings.token_pack) if settings.token_pack else None


def _text(value: Any) -> Any:
    try:
        text = value.decode("utf-8-sig") if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return DataError("it is not UTF-8")
    if isinstance(text, list | memoryview):
        return DataError("it is no text, but a list. If that has token ids, leave out pack.tokenizer")
    return text if type(text) is str else DataError(f"it is no text, but a {type(value).__name__}")


def _stored_ids(value: Any) -> Any:
    if type(value) is memoryview:  # a list of integers, straight from its column
        return value
    try:
        if isinstance(value, bytes):
            value = np.load(io.BytesIO(value)) if is_npy(value) else json.loads(value)
        ids = np.asarray(value)
    except (ValueError, EOFError, OverflowError):
        ids = np.array("")
    if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
        return ids
    hint = "" if isinstance(value, list) else ". If it is text, set pack.tokenizer"
    return DataError(f"it is no list of token ids, which are all integers{hint}")


def _backend_of(given: Any) -> tuple[Any, str | None]:
    """A tokenizer of our own that neither pads nor truncates, and the text of its end token if that is known."""
    require_extra("tokenizers", "pack.tokenizer", "tokenizers")
    import tokenizers

    try:
        if isinstance(given, str):
            backend, end = tokenizers.Tokenizer.from_file(_file(given, "tokenizer.json")), _saved_end_token(given)
        else:
            backend = tokenizers.Tokenizer.from_str(getattr(given, "backend_tokenizer", given).to_str())
            end = getattr(given, "eos_token", None)
    except Exception as error:  # of the library, the Hub or the network
        name = printable(given if isinstance(given, str) else type(given).__name__)
        raise ConfigError(
            f"pack.tokenizer: cannot load a tokenizer.json from {name!r} ({describe_error(error)})"
        ) from None
    backend.no_padding()
    backend.no_truncation()
    return backend, end


def _file(place: str, name: str) -> str:
    """The path of one of a tokenizer's files, which is downloaded if `place` is a name on the Hub."""
    if os.path.isdir(place):
        return os.path.join(place, name)
    if os.path.exists(place) or place.endswith(".json") or place.startswith(("/", ".")):
        return place if name == "tokenizer.json" else os.path.join(os.path.dirname(place), name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(place, name)


def _saved_end_token(place: str) -> str | None:
    from huggingface_hub.errors import EntryNotFoundError

    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        with contextlib.suppress(FileNotFoundError, EntryNotFoundError), open(_file(place, name), "rb") as file:
            if token := json.load(file).get("eos_token"):
                return token if isinstance(token, str) else token["content"]
    return None


def _end_id(backend: Any, end: int | str | None) -> int:
    if isinstance(end, int):
        if end >= 2**32 or backend.id_to_token(end) is None:
            raise ConfigError(f"pack.end_token: the tokenizer has no token with the id {end}")
        return end
    special = [token.content for token in backend.get_added_tokens_decoder().values()]
    for token in _USUAL_END_TOKENS if end is None else [end]:
        if (found := backend.token_to_id(token)) is not None and (end is not None or token in special):
            return found
    problem = "does not say which token ends a document" if end is None else f"has no token {printable(end)!r}"
    raise ConfigError(f"pack: the tokenizer {problem}. Set end_token. Its special tokens are: {first_few(special, 10)}")
