"""The Loader's option `normalize`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictInt, StrictStr, model_validator

from shardmix.config.model import Model
from shardmix.config.values import Positive, Real, word

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def _for_each_channel(value: Any) -> Any:
    """Turn one number, alone or in a list, into the same for all three channels."""
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3):
        raise ValueError(f"give one number, or three for red, green and blue, got {len(values)}")
    return values * 3 if len(values) == 1 else values


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


class Normalize(Model):
    """Makes each value of a photo ``(value / 255 - mean) / std``."""

    mean: Annotated[tuple[Real, Real, Real], BeforeValidator(_for_each_channel)]
    std: Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_for_each_channel)]
    fields: (
        Annotated[frozenset[StrictStr | StrictInt], Field(min_length=1), BeforeValidator(_listed)]
        | None
    ) = None
    """The photos' names in the batch, or their places in a tuple. By default the fields that were
    decoded as rgb or video."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if word(value) == "imagenet":
            return _IMAGENET
        if not isinstance(value, Mapping):
            raise ValueError('write "imagenet", or {"mean": ..., "std": ...}')
        if value.keys() == {"fields"}:
            return {**_IMAGENET, **value}
        return value

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if max(self.mean) > 1:
            raise ValueError(
                f"mean is for values from 0 to 1, got {list(self.mean)}. Divide mean and std by 255"
            )
        return self
