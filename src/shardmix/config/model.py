"""The base of all settings, and messages that name the wrong key and its cure."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from shardmix.errors import ConfigError
from shardmix.util.text import printable, suggest

T = TypeVar("T")


class Model(BaseModel):
    """Frozen settings. A key set to None takes its default, and an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def longhand(cls, value: Any) -> Any:
        """Turn a setting's short form into its mapping."""
        return value

    @classmethod
    def refuse_unknown(cls, settings: Mapping[str, Any]) -> None:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in settings:
            if key not in known:
                hint = (
                    "Is a comma used as a decimal point?"
                    if str(key)[:1].isdigit()
                    else suggest(key, known)
                )
                raise ValueError(f"unknown key {printable(key)!r}. {hint}")

    @model_validator(mode="wrap")
    @classmethod
    def _known_keys(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        value = cls.longhand(value)
        if not isinstance(value, Mapping):
            return validate(value)
        cls.refuse_unknown(value)
        return validate({key: item for key, item in value.items() if item is not None})


def checked(kind: type[T] | Any, value: Any, where: str = "") -> T:
    """Validate `value` as `kind`, or raise one ConfigError that lists each mistake under its key."""
    try:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind.model_validate(value)  # type: ignore[return-value]
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise ConfigError(
            "\n".join(_describe(problem, where) for problem in error.errors()[:10])
        ) from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _describe(problem: Any, where: str) -> str:
    path = ".".join(printable(part) for part in (where, *problem["loc"]) if part != "")
    given = problem["input"]
    if problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        text = "this setting is required"
    elif problem["type"] == "model_type":
        text = f"should be a mapping of settings, got a {type(given).__name__}"
    else:
        text = problem["msg"].removeprefix("Input ")
        may_hold_secrets = "storage_options" in path or "shards" in path or "://" in str(given)
        if isinstance(given, str | int | float) and not may_hold_secrets:
            text += f", got {printable(repr(given), 60)}"
    return f"{path}: {text}" if path else text
