"""Single values as people type them: ``25 %``, ``1e3``, ``512MiB``, ``Down``."""

import math
import numbers
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError, WithJsonSchema

from shardmix.util.text import describe_error
from shardmix.util.urls import redact_url

MOST_SAMPLES = 2**44
_BYTES, _BOOL = TypeAdapter(ByteSize), TypeAdapter(bool)


def number(value: Any) -> Any:
    """A number from a number, a numpy or torch scalar, or text."""
    if hasattr(value, "item") and getattr(value, "ndim", 0) == 0:
        value = value.item()
    if isinstance(value, str):
        if "," in value:
            raise ValueError(
                f"{value!r} is ambiguous: write decimals with a point, and no thousands separator"
            )
        try:
            exact = Decimal(value.strip())
        except InvalidOperation:
            raise ValueError(f"{value!r} is not a number") from None
        return (
            int(exact)
            if exact.is_finite() and exact == exact.to_integral() and abs(exact) < 2**80
            else float(exact)
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{value!r} is not a number")
    return value


def sample_count(value: Any, name: str) -> int:
    """A count of samples in another tool's file. `name` says whose it is."""
    try:
        found = value if type(value) is int else number(value)
        if found != int(found) or not 0 <= found < MOST_SAMPLES:
            raise ValueError(f"{value!r} is not a count")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{redact_url(name)}: {error}") from None
    return int(found)


def weight(value: Any) -> float | str:
    """A plain weight as a float, or a fixed share as text such as ``'25.0%'``."""
    fixed = isinstance(value, str) and value.strip().endswith("%")
    amount = float(number(value.strip()[:-1] if fixed else value))
    if not math.isfinite(amount) or amount < 0:
        raise ValueError(f"a weight must be finite and not negative, got {value!r}")
    return f"{amount!r}%" if fixed else amount


def word(value: Any) -> Any:
    """One of a few fixed words, in any case and with ``-`` or ``_``."""
    return re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else value


def switch(value: Any) -> bool | None:
    """True or False for a word such as ``yes`` or ``Off``, and otherwise None. A single letter may be a field."""
    text = str(value).strip()
    try:
        return _BOOL.validate_python(text) if len(text) > 1 else None
    except ValidationError:
        return None


def _byte_count(value: Any) -> Any:
    if not isinstance(value, str) or "," in value or not value.strip()[-1:].isalpha():
        return number(value)
    try:
        return int(_BYTES.validate_python(value))
    except ValidationError:
        raise ValueError(f"{value!r} is not a size such as 512MiB") from None


def _pair(value: Any) -> Any:
    if isinstance(value, str):
        value = re.split(r"\s*[x\u00d7]\s*", value.strip().lower())
        return value * 2 if len(value) == 1 else value
    return (value, value) if isinstance(value, numbers.Real) else value


def _path(value: Any) -> Any:
    return os.path.expanduser(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def import_function(value: Any) -> Any:
    """The function that ``module:function`` names."""
    if not isinstance(value, str):
        return value
    if ":" not in value:
        raise ValueError(f"{value!r} does not name a function as 'module:function'")
    try:
        return pkgutil.resolve_name(value.strip())
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {value!r}: {describe_error(error)}") from None


def label(value: Any) -> str:
    """A name or a sample's value as text, so that ``2024`` and ``"2024"`` are the same."""
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def named(value: Any) -> Any:
    """A mapping with its keys as text."""
    if not isinstance(value, Mapping):
        return value
    result = {label(key): item for key, item in value.items()}
    if len(result) < len(value):
        raise ValueError("a name stands twice, as a number and as text")
    return result


def _schema(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types)})


_NUMERIC = _schema("number", "string")
Whole = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(number), _NUMERIC]
Count = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(number), _NUMERIC]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(number), _NUMERIC]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(number), _NUMERIC]
Bytes = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_byte_count), _NUMERIC]
Weight = Annotated[float | str, BeforeValidator(weight), _NUMERIC]
Weights = Annotated[dict[str, Weight], BeforeValidator(named)]
Size = Annotated[tuple[Count, Count], BeforeValidator(_pair), _schema("array", "integer", "string")]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Function = Annotated[Callable[..., Any], BeforeValidator(import_function), _schema("string")]
Word = BeforeValidator(word)
