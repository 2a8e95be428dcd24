"""The conditions of `where`."""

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

_SINGLE_VALUES = (str, numbers.Real, decimal.Decimal, datetime.date, datetime.time, uuid.UUID)
_FROM_A_FILE = "For values in a file, write {in_file: PATH} or {not_in_file: PATH}"


def _labels(given: Any) -> frozenset[str]:
    """The labels of a value or of a list of values. Anything else would match no sample, and is refused."""
    if hasattr(given, "tolist"):  # an array, a tensor or a series
        given = given.tolist()
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    listed = list(given) if is_list else [given]
    if set(map(type, listed)) <= {str}:
        return frozenset(listed)
    return frozenset(map(_label_of_value, listed))


def _label_of_value(value: Any) -> str:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, _SINGLE_VALUES) and value == value:
        return label(value)
    if isinstance(value, os.PathLike | Mapping):
        raise ValueError(
            f"give values, not a {'mapping' if isinstance(value, Mapping) else 'path'}. {_FROM_A_FILE}"
        )
    if callable(value):
        raise ValueError(
            "give values, not a function. Call it yourself, and list the values that it picks"
        )
    if value is None or isinstance(value, float):
        raise ValueError(
            "null and NaN match no sample. To keep samples without a value, add missing: keep"
        )
    raise ValueError(f"give texts, numbers or booleans, not a {type(value).__name__}")


Labels = Annotated[frozenset[str], BeforeValidator(_labels), WithJsonSchema({})]


class Condition(Model):
    """What a sample's value must be. A single value or a list is short for ``in``."""

    among: Labels | None = Field(None, alias="in")
    not_in: Labels | None = None
    in_file: Location | None = Field(None, repr=False)
    not_in_file: Location | None = Field(None, repr=False)
    min: Real | None = None
    max: Real | None = None
    above: Real | None = None
    below: Real | None = None
    missing: Annotated[Literal["drop", "keep"], Word] | None = None
    """What becomes of a sample that has no value. By default it fails a condition that says what a value must be."""

    @classmethod
    def longhand(cls, value: Any) -> Any:
        if value is None:
            return {}
        return value if isinstance(value, Mapping | cls) else {"in": value}

    @property
    def only_excludes(self) -> bool:
        """Whether it is a blocklist and no more, and so says nothing about a sample that has no value."""
        return self.model_fields_set <= {"not_in", "not_in_file"}

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("give a value, a list, or a range such as {min: 0.5}")
        return self
