"""Loads a tokenizer of Hugging Face's so that it gives the ids that AutoTokenizer gives.

Many of transformers' classes rebuild parts of tokenizer.json, and only transformers knows how. So it loads the files
if they name a class and it is installed. Otherwise the tokens and options of the config files are applied here.
"""

import importlib.util
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmix.errors import ConfigError, errors_at
from shardmix.util.extras import require_extra
from shardmix.util.text import describe_error, printable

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
    """A `tokenizers.Tokenizer` that nobody else holds, with what that class does not save."""

    backend: Any
    end_token: str | None
    splits_special_tokens: bool = (
        False  # whether their texts in a document are tokenized like any other text
    )


def load_tokenizer(given: Any, raw: bool) -> LoadedTokenizer:
    """Load a name on the Hub, a file or a folder, or copy a tokenizer. The result neither pads nor truncates.

    A `raw` one is its tokenizer.json alone, and takes only the end token from the config files.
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


def _copy_of(tokenizer: Any) -> LoadedTokenizer:
    import tokenizers

    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    splits = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    return LoadedTokenizer(copy, getattr(tokenizer, "eos_token", None), bool(splits))


def _from_files(place: str, raw: bool) -> LoadedTokenizer:
    import tokenizers

    path = _path_of(place, "tokenizer.json")
    config = _read_config(place, "tokenizer_config.json")
    lists_added_tokens = (
        "added_tokens_decoder" in config
    )  # which takes the place of two older files
    special = (
        {}
        if lists_added_tokens and config.get("eos_token")
        else _read_config(place, "special_tokens_map.json")
    )
    end_token = _text_of(config.get("eos_token") or special.get("eos_token"))
    if raw:
        return LoadedTokenizer(tokenizers.Tokenizer.from_file(path), end_token)

    added = {} if lists_added_tokens else _read_config(place, "added_tokens.json")
    if (
        os.path.basename(path) == "tokenizer.json"
        and os.path.exists(path)
        and importlib.util.find_spec("transformers")
    ):
        model_config = _read_config(place, "config.json")
        if "tokenizer_class" in config or "model_type" in model_config:
            loaded = _by_transformers(
                os.path.dirname(os.path.abspath(path)) if _is_local(place) else place
            )
            return loaded._replace(end_token=loaded.end_token or end_token)

    backend = tokenizers.Tokenizer.from_file(path)
    if not lists_added_tokens:
        config |= special
    _add_tokens(backend, config, added)
    end_token = _text_of(config.get("eos_token")) or end_token
    return LoadedTokenizer(backend, end_token, bool(config.get("split_special_tokens")))


def _by_transformers(place: str) -> LoadedTokenizer:
    """Load files that are on this machine by now. Over the network, transformers takes a failed one for absent."""
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            place, local_files_only=True, trust_remote_code=False
        )
        return LoadedTokenizer(
            tokenizer.backend_tokenizer, tokenizer.eos_token, bool(tokenizer.split_special_tokens)
        )
    except Exception as error:  # transformers raises all kinds
        raise ConfigError(
            f"AutoTokenizer cannot load {printable(place)!r} as a fast tokenizer ({describe_error(error)}). Pass a "
            "tokenizer that you have loaded, or a folder that holds only its tokenizer.json"
        ) from None


def _add_tokens(backend: Any, config: dict[str, Any], added: dict[str, int]) -> None:
    """Add the tokens that only the config files have, in the order in which transformers numbers them."""
    from tokenizers import AddedToken

    def token_of(saved: Any, **options: bool) -> Any:
        saved_options = {
            key: saved[key] for key in _TOKEN_OPTIONS if isinstance(saved, dict) and key in saved
        }
        return AddedToken(_text_of(saved), **saved_options | options)

    special = list(_special_tokens(config))
    special_texts = set(map(_text_of, special))
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    by_id = {
        int(number): token_of(saved)
        for number, saved in config.get("added_tokens_decoder", {}).items()
    }
    for text, number in added.items():
        if text not in present:
            by_id[number] = token_of(text, special=text in special_texts)
    backend.add_tokens([by_id[number] for number in sorted(by_id)])
    present.update(token.content for token in by_id.values())
    backend.add_tokens(
        [token_of(saved, special=True) for saved in special if _text_of(saved) not in present]
    )


def _special_tokens(config: dict[str, Any]) -> Iterator[Any]:
    """Yield each special token that a config names, as its text or as a mapping with its options."""
    others = [key for key in config if key.endswith("_token") and key not in _NAMED_TOKENS]
    for key in (*_NAMED_TOKENS, *others):
        if isinstance(config.get(key), str | dict):
            yield config[key]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
    yield from extra.values() if isinstance(extra, dict) else extra


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _is_local(place: str) -> bool:
    return os.path.exists(place) or place.endswith(".json") or place.startswith(("/", "."))


def _path_of(place: str, name: str) -> str:
    """Return the path of one of a tokenizer's files, which is downloaded if `place` is a name on the Hub."""
    if os.path.isdir(place):
        return os.path.join(place, name)
    if _is_local(place):
        return place if name == "tokenizer.json" else os.path.join(os.path.dirname(place), name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(place, name)


def _read_config(place: str, name: str) -> dict[str, Any]:
    """Read one of a tokenizer's config files. Only one that is known not to exist counts as empty."""
    try:
        with open(_path_of(place, name), "rb") as file:
            return dict(json.load(file))
    except Exception as error:  # of the file, the Hub or the network
        if _is_absent(place, name, error):
            return {}
        raise ConfigError(
            f"cannot read the {name} of {printable(place)!r}, which bears on its ids and its end token "
            f"({describe_error(error)}). Try again, or give a folder with the tokenizer's files. If the Hub's cache "
            "has them all, set HF_HUB_OFFLINE=1"
        ) from None


def _is_absent(place: str, name: str, error: Exception) -> bool:
    if _is_local(place):
        return isinstance(error, FileNotFoundError)
    replies = [
        getattr(fault, "response", None) for fault in (error, error.__cause__)
    ]  # a mirror's 404 is wrapped
    if any(reply is not None and reply.status_code == 404 for reply in replies):
        return True
    from huggingface_hub import constants, try_to_load_from_cache

    if (
        constants.HF_HUB_OFFLINE and name != "tokenizer_config.json"
    ):  # a download does not record which others it lacks
        return isinstance(error, FileNotFoundError)
    # Besides a path or None, this gives a mark for a file of which the Hub has said before that it does not exist.
    return not isinstance(try_to_load_from_cache(place, name), str | None)
