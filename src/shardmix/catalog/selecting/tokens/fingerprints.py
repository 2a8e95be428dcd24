"""Describes tokenizers, so that cached token counts are tied to the tokenizer that made them.

A description holds only what stays the same in other processes and in other releases of the
library. Indexes and states store its digest, so its form must not change.
"""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

_CALL_DEPTH = 3  # how far the functions that a function calls are followed


def describe_backend(backend: Any) -> object:
    """Describe all that decides the ids of a text, except the tokens that are put around it."""
    saved = json.loads(backend.to_str())
    model = saved["model"]
    vocabulary = model.pop("vocab")
    if isinstance(vocabulary, list):
        # The last digits of a score change when it is saved and loaded.
        vocabulary = [(token, round(score, 6)) for token, score in vocabulary]
    else:
        vocabulary = sorted(vocabulary.items())
    options = {key: value for key, value in model.items() if value and key != "merges"}
    steps = [options, saved["added_tokens"], saved["normalizer"], saved["pre_tokenizer"]]
    steps_text = json.dumps(steps, sort_keys=True)
    return vocabulary, _merges(model), steps_text, backend.encode_special_tokens


def describe_raw_backend(backend: Any) -> object:
    """Describe a tokenizer for the cache keys of the counts that `raw_lengths` asks for."""
    saved = json.loads(backend.to_str())
    vocabulary = sorted(backend.get_vocab().items())
    steps = [saved.get(step) for step in ("normalizer", "pre_tokenizer", "post_processor")]
    return vocabulary, _merges(saved["model"]), json.dumps(steps, sort_keys=True)


def _merges(model: dict[str, Any]) -> list[str]:
    """Return a BPE model's merges as texts. Some releases of the library save them as pairs."""
    merges = model.get("merges") or ()
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]


def source_of(function: Callable[..., Any]) -> str:
    """Return a function's source text, or an empty text if it has none."""
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""


def describe_function(value: Any, depth: int = _CALL_DEPTH) -> object:
    """Describe a function by its source, and by the constants and functions that it uses.

    A constant describes itself, and any other object gives None.
    """
    if isinstance(value, bool | int | float | str | bytes | re.Pattern):
        return value
    if not depth:
        return None
    if isinstance(value, tuple):
        return [describe_function(item, depth - 1) for item in value]
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
        return [describe_function(part, depth) for part in parts]
    function = getattr(value, "__func__", value)
    if not inspect.isfunction(function):
        return None
    used = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    with contextlib.suppress(ValueError):  # a variable of the enclosing function has no value yet
        closure = inspect.getclosurevars(function)
        variables = {**closure.globals, **closure.nonlocals}
        used += [variables[name] for name in sorted(variables)]
    return source_of(function), [describe_function(item, depth - 1) for item in used]
