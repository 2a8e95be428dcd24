"""Loads a Hugging Face tokenizer so that it gives the same ids as AutoTokenizer.

Many of transformers' classes rebuild parts of tokenizer.json, and only transformers knows how. So
it loads the files if they name a class and it is installed. Otherwise the tokens and options of the
config files are applied here.
"""

import importlib.util
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.util.extras import require_extra
from shardmix.util.text import describe_error, printable

T = TypeVar("T")

# JSON can hold half a surrogate pair, as in a text that was cut inside an emoji.
_SURROGATE = re.compile("[\ud800-\udfff]")
_NAMED_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class LoadedTokenizer(NamedTuple):
    """A private copy of a `tokenizers.Tokenizer`, with the settings that it does not save."""

    backend: Any
    end_token: str | None
    # Whether a special token that is spelt out in a document is tokenized like any other text.
    splits_special_tokens: bool = False
    named_tokens: Mapping[str, str] = {}  # such as bos_token, which chat templates print


def is_hugging_face(given: Any) -> bool:
    """Tell whether `pack.tokenizer` is a name, a path, or an object of Hugging Face's libraries."""
    is_object = hasattr(given, "encode_batch") or hasattr(given, "backend_tokenizer")
    return isinstance(given, str) or is_object


def load_tokenizer(given: Any, raw: bool) -> LoadedTokenizer:
    """Load or copy a tokenizer, with padding and truncation turned off.

    Args:
        given: A name on the Hub, a file, a folder, or a tokenizer object.
        raw: Use tokenizer.json alone, and take only the end token from the config files.
    """
    require_extra("tokenizers", "pack.tokenizer", "tokenizers")
    name = printable(given if isinstance(given, str) else type(given).__name__)
    try:
        with errors_at("pack.tokenizer"):
            loaded = _from_files(given, raw) if isinstance(given, str) else _copy_of(given)
    except ConfigError:
        raise
    except Exception as error:  # of the library, the Hub or the network
        raise ConfigError(
            f"pack.tokenizer: cannot load a tokenizer.json from {name!r} ({describe_error(error)})"
        ) from None
    loaded.backend.no_padding()
    loaded.backend.no_truncation()
    return loaded._replace(splits_special_tokens=False) if raw else loaded


def encode_each(encode_batch: Callable[..., list[Any]], texts: list[str]) -> list[Any]:
    """Return each text's encoding without start and end tokens, or a `DataError`."""
    try:
        return encode_batch(texts, add_special_tokens=False)
    except Exception as error:  # the library raises no narrower kind
        if len(texts) > 1:  # find out which of them failed
            return [encode_each(encode_batch, [text])[0] for text in texts]
        if surrogate := _SURROGATE.search(texts[0]):
            code = f"U+{ord(surrogate[0]):X}"
            return [DataError(f"it is not Unicode, since {code} is half of a character")]
        return [cannot_tokenize(error)]


def cannot_tokenize(error: Exception) -> DataError:
    # These words are in the fingerprint of a function that fails on its probe, so they must stay.
    return DataError(f"it cannot be tokenized ({describe_error(error)})")


def _copy_of(tokenizer: Any) -> LoadedTokenizer:
    import tokenizers

    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    splits = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    named = _named_tokens(getattr(tokenizer, "special_tokens_map", {}))
    return LoadedTokenizer(copy, getattr(tokenizer, "eos_token", None), bool(splits), named)


def _from_files(location: str, raw: bool) -> LoadedTokenizer:
    import tokenizers

    path = _path_of(location, "tokenizer.json")
    config = read_config(location, "tokenizer_config.json")
    # This key replaces two older files: special_tokens_map.json and added_tokens.json.
    lists_added_tokens = "added_tokens_decoder" in config
    special = {}
    if not (lists_added_tokens and config.get("eos_token")):
        special = read_config(location, "special_tokens_map.json")
    end_token = _text_of(config.get("eos_token") or special.get("eos_token"))
    if raw:
        return LoadedTokenizer(tokenizers.Tokenizer.from_file(path), end_token)

    added = {} if lists_added_tokens else read_config(location, "added_tokens.json")
    if _needs_transformers(location, path, config):
        if _is_local(location):
            location = os.path.dirname(os.path.abspath(path))
        loaded = _from_transformers(location)
        return loaded._replace(end_token=loaded.end_token or end_token)

    backend = tokenizers.Tokenizer.from_file(path)
    if not lists_added_tokens:
        config |= special
    _add_tokens(backend, config, added)
    end_token = _text_of(config.get("eos_token")) or end_token
    splits = bool(config.get("split_special_tokens"))
    return LoadedTokenizer(backend, end_token, splits, _named_tokens(special | config))


def _needs_transformers(location: str, path: str, config: dict[str, Any]) -> bool:
    """Tell whether the files name a class of transformers, and that library is installed."""
    if os.path.basename(path) != "tokenizer.json" or not os.path.exists(path):
        return False
    if not importlib.util.find_spec("transformers"):
        return False
    model_config = read_config(location, "config.json")
    return "tokenizer_class" in config or "model_type" in model_config


def _from_transformers(location: str) -> LoadedTokenizer:
    """Load files that are on disk by now, since transformers takes a failed download as absent."""
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            location, local_files_only=True, trust_remote_code=False
        )
        splits = bool(tokenizer.split_special_tokens)
        named = _named_tokens(tokenizer.special_tokens_map)
        return LoadedTokenizer(tokenizer.backend_tokenizer, tokenizer.eos_token, splits, named)
    except Exception as error:  # transformers raises all kinds
        raise ConfigError(
            f"AutoTokenizer cannot load {printable(location)!r} as a fast tokenizer "
            f"({describe_error(error)}). Pass a tokenizer that you have loaded, or a folder that "
            "holds only its tokenizer.json"
        ) from None


def _add_tokens(backend: Any, config: dict[str, Any], added: dict[str, int]) -> None:
    """Add the tokens that only the config files have, numbered as transformers would."""
    special = list(_special_tokens(config))
    special_texts = set(map(_text_of, special))
    present = {token.content for token in backend.get_added_tokens_decoder().values()}

    listed = config.get("added_tokens_decoder", {})
    by_id = {int(token_id): _added_token(saved) for token_id, saved in listed.items()}
    for text, token_id in added.items():
        if text not in present:
            by_id[token_id] = _added_token(text, special=text in special_texts)
    backend.add_tokens([by_id[token_id] for token_id in sorted(by_id)])

    present.update(token.content for token in by_id.values())
    absent = [saved for saved in special if _text_of(saved) not in present]
    backend.add_tokens([_added_token(saved, special=True) for saved in absent])


def _added_token(saved: Any, **overrides: bool) -> Any:
    """Make a `tokenizers.AddedToken` of a token as a config file has it."""
    from tokenizers import AddedToken

    options = {}
    if isinstance(saved, dict):
        options = {key: saved[key] for key in _TOKEN_OPTIONS if key in saved}
    return AddedToken(_text_of(saved), **options | overrides)


def _special_tokens(config: dict[str, Any]) -> Iterator[Any]:
    """Yield each special token that a config names, as a text or a mapping with options."""
    others = [key for key in config if key.endswith("_token") and key not in _NAMED_TOKENS]
    for key in (*_NAMED_TOKENS, *others):
        if isinstance(config.get(key), str | dict):
            yield config[key]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
    yield from extra.values() if isinstance(extra, dict) else extra


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the special tokens that a config has under names such as ``bos_token``."""
    extra = config.get("extra_special_tokens")
    named = {**config, **extra} if isinstance(extra, dict) else config
    return {
        name: _text_of(token)
        for name, token in named.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _is_local(location: str) -> bool:
    return os.path.exists(location) or location.endswith(".json") or location.startswith(("/", "."))


def _path_of(location: str, name: str) -> str:
    """Return the path of one of a tokenizer's files, which is downloaded if it is on the Hub."""
    if os.path.isdir(location):
        return os.path.join(location, name)
    if _is_local(location):  # it is the tokenizer's own file, whatever its name
        if name == "tokenizer.json":
            return location
        return os.path.join(os.path.dirname(location), name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(location, name)


def read_config(location: str, name: str) -> dict[str, Any]:
    """Read a tokenizer's config file. An absent one counts as empty."""
    return read_file(location, name, lambda data: dict(json.loads(data))) or {}


def read_file(location: str, name: str, parse: Callable[[bytes], T]) -> T | None:
    """Read and parse a tokenizer's file. Only one that is known to be absent gives None."""
    try:
        with open(_path_of(location, name), "rb") as file:
            return parse(file.read())
    except Exception as error:  # of the file, the Hub or the network
        if _is_absent(location, name, error):
            return None
        raise ConfigError(
            f"cannot read the {name} of {printable(location)!r}, which affects its ids and its end "
            f"token ({describe_error(error)}). Try again, or give a folder with the tokenizer's "
            "files. If the Hub's cache has them all, set HF_HUB_OFFLINE=1"
        ) from None


def _is_absent(location: str, name: str, error: Exception) -> bool:
    """Tell whether the error from reading a file means that the file does not exist."""
    if _is_local(location):
        return isinstance(error, FileNotFoundError)
    for fault in (error, error.__cause__):  # a mirror's 404 is wrapped in another error
        response = getattr(fault, "response", None)
        if response is not None and response.status_code == 404:
            return True
    from huggingface_hub import constants, try_to_load_from_cache

    if constants.HF_HUB_OFFLINE and name != "tokenizer_config.json":
        # A download does not record which of the other files the repository lacks.
        return isinstance(error, FileNotFoundError)
    # This returns a path, None, or a sentinel if the Hub has said that there is no such file.
    return not isinstance(try_to_load_from_cache(location, name), str | None)
