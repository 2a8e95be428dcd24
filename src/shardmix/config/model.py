"""The pydantic base of all settings, and error messages that name the setting that is wrong."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from shardmix.errors import ConfigError
from shardmix.util.text import printable, suggest

T = TypeVar("T")

_MAX_LISTED_MISTAKES = 10


class Model(BaseModel):
    """Frozen settings. A key set to None takes its default, and an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Turn a short form into the full mapping, such as ``pack: 512`` into ``{length: 512}``."""
        return value

    @classmethod
    def refuse_unknown(cls, settings: Mapping[str, Any]) -> None:
        """Raise a ValueError for the first key that is no setting, with the likely one."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in settings:
            if key in known:
                continue
            problem = f"unknown key {printable(key)!r}"
            if str(key)[:1].isdigit():  # YAML reads {weight: 0,25} as the keys weight and 25
                raise ValueError(f"{problem}. Is a comma used as a decimal point?")
            raise ValueError(f"{problem}. {suggest(key, known)}")

    @property
    def keys_set(self) -> dict[str, Any]:
        """The keys that were set, with their values."""
        fields = type(self).model_fields
        return {fields[name].alias or name: getattr(self, name) for name in self.model_fields_set}

    @model_validator(mode="wrap")
    @classmethod
    def _normalize(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        value = cls.expand_shorthand(value)
        if not isinstance(value, Mapping):
            return validate(value)
        cls.refuse_unknown(value)
        return validate({key: item for key, item in value.items() if item is not None})


def checked(kind: type[T] | Any, value: Any, where: str = "") -> T:
    """Validate and convert a value, or raise one `ConfigError` that lists its mistakes.

    Args:
        kind: A `Model`, or any type that pydantic can validate.
        value: What the user gave.
        where: The name of the setting or argument, with which each mistake's line starts.
    """
    try:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind.model_validate(value)  # type: ignore[return-value]
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        lines = [_describe(mistake, where) for mistake in error.errors()[:_MAX_LISTED_MISTAKES]]
        raise ConfigError("\n".join(lines)) from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _describe(mistake: Mapping[str, Any], where: str) -> str:
    """Reword one of pydantic's errors as ``dotted.setting: what is wrong``."""
    setting = ".".join(printable(part) for part in (where, *mistake["loc"]) if part != "")
    given = mistake["input"]
    if mistake["type"] == "value_error":  # raised by one of our validators
        text = str(mistake["ctx"]["error"])
    elif mistake["type"] == "missing":
        text = "this setting is required"
    elif mistake["type"] == "model_type":
        text = f"should be a mapping of settings, got a {type(given).__name__}"
    else:
        text = mistake["msg"].removeprefix("Input ")
        may_be_secret = "storage_options" in setting or "shards" in setting or "://" in str(given)
        if isinstance(given, str | int | float) and not may_be_secret:
            text += f", got {printable(repr(given), 60)}"
    return f"{setting}: {text}" if setting else text
