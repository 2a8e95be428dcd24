"""The setting `holdout`, which takes samples out of training."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from shardmix.config.model import Model
from shardmix.config.values import number


def _fraction(value: Any) -> float:
    """Read a share such as 0.001 or "0.1%". False stands for 0."""
    if value is True:
        raise ValueError("give the share of the samples to hold out, such as 0.001")
    is_percentage = isinstance(value, str) and value.strip().endswith("%")
    if is_percentage:  # moving the point gives the very float that 0.007 does, and dividing may not
        value = f"{number(value.strip().removesuffix('%')):.15f}e-2"
    fraction = 0 if value is False else number(value)
    if not 0 <= fraction < 1:
        raise ValueError(
            f"give a share of the samples from 0 to below 1, such as 0.001, got {fraction!r}"
        )
    return float(fraction)


Fraction = Annotated[
    float, BeforeValidator(_fraction), WithJsonSchema({"type": ["number", "string", "boolean"]})
]


class Holdout(Model):
    """The samples that are kept out of training. It may be written as just its fraction."""

    fraction: Fraction
    """About what share of the samples is held out, or with `by`, of the distinct values."""
    by: Annotated[str, Field(min_length=1)] | None = None
    """A value such as json.scene. Samples in which it is equal stay on one side."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, cls | Mapping) else {"fraction": value}
