"""The conditions of `where`, which select samples by a value."""

import datetime
import decimal
import numbers
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from shardmix.config.model import Model
from shardmix.config.values import Location, Real, Word, label

_SCALAR_TYPES = (str, numbers.Real, decimal.Decimal, datetime.date, datetime.time, uuid.UUID)
_FILE_HINT = "For values in a file, write {in_file: PATH} or {not_in_file: PATH}"


def _labels(given: Any) -> frozenset[str]:
    """Return the `label` of one value, or of each value in a collection."""
    if hasattr(given, "tolist"):  # an array, a tensor or a series
        given = given.tolist()
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    values = list(given) if is_collection else [given]
    if set(map(type, values)) <= {str}:  # a quick way, for blocklists of millions of keys
        return frozenset(values)
    return frozenset(map(_label_of_scalar, values))


def _label_of_scalar(value: Any) -> str:
    """Return a scalar's `label`. Anything else would match no sample, and is refused."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, _SCALAR_TYPES) and value == value:  # NaN is not equal to itself
        return label(value)

    if isinstance(value, Mapping):
        raise ValueError(f"give values, not a mapping. {_FILE_HINT}")
    if isinstance(value, os.PathLike):
        raise ValueError(f"give values, not a path. {_FILE_HINT}")
    if callable(value):
        raise ValueError(
            "give values, not a function. Call it yourself, and list the values that it picks"
        )
    if value is None or isinstance(value, float):
        raise ValueError(
            "null and NaN match no sample. To keep samples without a value, add missing: keep"
        )
    raise ValueError(f"give strings, numbers or booleans, not a {type(value).__name__}")


Labels = Annotated[frozenset[str], BeforeValidator(_labels), WithJsonSchema({})]


class Condition(Model):
    """What a sample's value must be. A single value or a list is short for ``in``."""

    among: Labels | None = Field(None, alias="in")
    """Keep the samples that have one of these values."""
    not_in: Labels | None = None
    """Drop the samples that have one of these values."""
    in_file: Location | None = Field(None, repr=False)
    """Like `in`, with the values in a file."""
    not_in_file: Location | None = Field(None, repr=False)
    """Like `not_in`, with the values in a file."""
    min: Real | None = None
    """The value must be at least this."""
    max: Real | None = None
    """The value must be at most this."""
    above: Real | None = None
    """The value must be greater than this."""
    below: Real | None = None
    """The value must be less than this."""
    missing: Annotated[Literal["drop", "keep"], Word] | None = None
    """What becomes of a sample that has no value. By default it is dropped with a warning, and is
    an error if the condition only excludes values."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if value is None:
            return {}
        return value if isinstance(value, Mapping | cls) else {"in": value}

    @property
    def only_excludes(self) -> bool:
        """Whether this is a mere blocklist, which says nothing about samples without a value."""
        return self.model_fields_set <= {"not_in", "not_in_file"}

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("give a value, a list, or a range such as {min: 0.5}")
        return self
