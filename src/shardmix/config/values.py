"""Converts single values from the ways people type them: ``25 %``, ``1e3``, ``512MiB``, ``Down``.

The functions raise ValueError. The annotated types at the end apply them in pydantic models.
"""

import math
import numbers
import os
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError, WithJsonSchema

from shardmix.util.text import describe_error
from shardmix.util.urls import redact_url

MOST_SAMPLES = 2**44  # a larger count in a manifest must be a mistake
MOST_AMOUNT = 10**15  # of tokens or samples. A float holds every count up to here exactly
_POWERS_OF_TEN = {"k": 3, "m": 6, "b": 9, "t": 12}
_BYTES = TypeAdapter(ByteSize)
_BOOL = TypeAdapter(bool)


def number(value: Any) -> Any:
    """Return a Python number for a number, a numpy or torch scalar, or a string."""
    if hasattr(value, "item") and getattr(value, "ndim", 0) == 0:
        value = value.item()
    if isinstance(value, str):
        return _parse_number(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{value!r} is not a number")
    return value


def _parse_number(text: str) -> int | float:
    """Return an int for a whole number such as ``1e3``, with no rounding, and else a float."""
    if "," in text:
        raise ValueError(
            f"{text!r} is ambiguous: write decimals with a point, and no thousands separator"
        )
    try:
        exact = Decimal(text.strip())
    except InvalidOperation:
        raise ValueError(f"{text!r} is not a number") from None
    is_whole = exact.is_finite() and exact == exact.to_integral()
    if is_whole and abs(exact) < 2**80:  # making an int of 1e999999 would take very long
        return int(exact)
    return float(exact)


def _amount(value: Any) -> Any:
    """Return a `number`, which may be written with k, M, B or T, as in ``1.5T``."""
    if not isinstance(value, str) or not value.strip()[-1:].isalpha() or "," in value:
        return number(value)  # which explains what is wrong with a comma
    found = re.fullmatch(r"([\d_]*\.?\d+)\s*([kmbt])", value.strip().lower())
    if not found:
        raise ValueError(f"{value!r} is not a number such as 300B. The letters are k, M, B and T")
    return _parse_number(f"{found[1]}e{_POWERS_OF_TEN[found[2]]}")


def sample_count(value: Any, name: str) -> int:
    """Validate a count of samples in another tool's file. An error starts with the `name`."""
    try:
        count = value if type(value) is int else number(value)
        if count != int(count) or not 0 <= count < MOST_SAMPLES:
            raise ValueError(f"{value!r} is not a count")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{redact_url(name)}: {error}") from None
    return int(count)


def weight(value: Any) -> float | str:
    """Return a relative weight as a float, and a fixed share as a string such as ``'25.0%'``."""
    is_percentage = isinstance(value, str) and value.strip().endswith("%")
    written_number = value.strip().removesuffix("%") if is_percentage else value
    amount = float(number(written_number))
    if not math.isfinite(amount):
        raise ValueError(f"a weight must be finite, got {value!r}")
    if amount < 0:
        raise ValueError(f"a weight must not be negative, got {value!r}")
    return f"{amount!r}%" if is_percentage else amount


def word(value: Any) -> Any:
    """Normalize the spelling of a fixed word, so that ``Up-Down`` becomes ``up_down``."""
    if not isinstance(value, str):
        return value
    return re.sub(r"[\s-]+", "_", value.strip().lower())


def switch(value: Any) -> bool | None:
    """Return True or False for a word such as ``yes`` or ``Off``, and None for anything else."""
    text = str(value).strip()
    if len(text) <= 1:  # y or n may be the name of a field
        return None
    try:
        return _BOOL.validate_python(text)
    except ValidationError:
        return None


def _byte_count(value: Any) -> Any:
    has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
    if not has_unit or "," in value:  # `number` explains what is wrong with a comma
        return number(value)
    try:
        return int(_BYTES.validate_python(value))
    except ValidationError:
        raise ValueError(f"{value!r} is not a size such as 512MiB") from None


def _height_and_width(value: Any) -> Any:
    """Split a size such as ``480x640``, and use a single number for both sides."""
    if isinstance(value, str):
        sides = re.split(r"\s*[x\u00d7]\s*", value.strip().lower())
        return sides * 2 if len(sides) == 1 else sides
    if isinstance(value, numbers.Real):
        return value, value
    return value


def _expand_home(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.path.expanduser(os.fspath(value))
    return value


def import_function(value: Any) -> Any:
    """Import the function that ``module:function`` names. What is no string is left as it is."""
    if not isinstance(value, str):
        return value
    if ":" not in value:
        raise ValueError(f"{value!r} does not name a function as 'module:function'")
    try:
        return pkgutil.resolve_name(value.strip())
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {value!r}: {describe_error(error)}") from None


def label(value: Any) -> str:
    """Return a name or a value as a string, so that 2024, 2024.0 and "2024" are all the same."""
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def named(value: Any) -> Any:
    """Return a mapping with each key turned into its `label`."""
    if not isinstance(value, Mapping):
        return value
    result = {label(key): item for key, item in value.items()}
    if len(result) < len(value):
        [(duplicate, _)] = Counter(map(label, value)).most_common(1)
        raise ValueError(f"duplicate key {duplicate!r}, as a string and as another type")
    return result


def _schema(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types)})


_NUMERIC = _schema("number", "string")

Whole = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(number), _NUMERIC]
Count = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(number), _NUMERIC]
Amount = Annotated[int, Field(ge=0, le=MOST_AMOUNT), BeforeValidator(_amount), _NUMERIC]
PositiveAmount = Annotated[int, Field(ge=1, le=MOST_AMOUNT), BeforeValidator(_amount), _NUMERIC]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(number), _NUMERIC]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(number), _NUMERIC]
Bytes = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_byte_count), _NUMERIC]
Weight = Annotated[float | str, BeforeValidator(weight), _NUMERIC]
Weights = Annotated[dict[str, Weight], BeforeValidator(named)]
Size = Annotated[
    tuple[Count, Count], BeforeValidator(_height_and_width), _schema("array", "integer", "string")
]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_expand_home)]
Function = Annotated[Callable[..., Any], BeforeValidator(import_function), _schema("string")]
Word = BeforeValidator(word)  # goes with a Literal, as in Annotated[Literal["drop", "keep"], Word]
