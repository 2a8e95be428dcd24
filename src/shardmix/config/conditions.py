"""The conditions of `where`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from shardmix.config.model import Model
from shardmix.config.values import Location, Real, label


def _labels(value: Any) -> Any:
    return frozenset(map(label, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))


Labels = Annotated[frozenset[str], BeforeValidator(_labels), WithJsonSchema({})]


class Condition(Model):
    """What a sample's value must be. A single value or a list is short for ``in``."""

    among: Labels | None = Field(None, alias="in")
    not_in: Labels | None = None
    in_file: Location | None = Field(None, repr=False)
    min: Real | None = None
    max: Real | None = None
    above: Real | None = None
    below: Real | None = None

    @classmethod
    def longhand(cls, value: Any) -> Any:
        if value is None or (isinstance(value, Mapping) and not value):
            raise ValueError("give a value, a list, or a range such as {min: 0.5}")
        return value if isinstance(value, Mapping | cls) else {"in": value}
