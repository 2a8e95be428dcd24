"""The options of the kinds `audio` and `video` that choose a clip, and the values they may name."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from shardmix.config.values import number, word

RANDOM = "random"
TIME_OPTIONS = ("start", "seconds", "end")
# The fields that hold a clip's stored times are read under such names, if `fields` is set.
_TIME_FIELD_PREFIX = "__time "


def _seconds_or_path(value: Any) -> float | str:
    """Return a number of seconds, the word ``random``, or the path of a stored value."""
    if word(value) == RANDOM:
        return RANDOM
    if isinstance(value, str) and value.strip()[:1] not in "0123456789.+-":
        return value.strip()
    seconds = float(number(value))
    if not 0 <= seconds < math.inf:
        raise ValueError(f"give seconds from 0 on, or the name of a stored value, got {value!r}")
    return seconds


def _check_length(value: float | str) -> float | str:
    if value in (0, RANDOM):
        raise ValueError(f"give seconds above 0, or the name of a stored value, got {value!r}")
    return value


Time = Annotated[
    float | str, BeforeValidator(_seconds_or_path), WithJsonSchema({"type": ["number", "string"]})
]
LaterTime = Annotated[Time, AfterValidator(_check_length)]


def is_path(time: float | str | None) -> bool:
    """Tell whether the value of one of the `TIME_OPTIONS` names a stored value."""
    return isinstance(time, str) and time != RANDOM


def readings_of(path: str, expand: str | None) -> list[str]:
    """Return the full paths that a time's path may stand for, best first.

    Under ``expand: json.segments``, ``start`` is short for ``json.segments.start``.
    """
    if expand is None or path.partition(".")[0] == expand.partition(".")[0]:
        return [path]
    return [f"{expand}.{path}", path]


def picks_of_times(paths: list[str], expand: str | None) -> Mapping[str, str]:
    """Return the entries that `fields` needs, so that the stored values at some paths are read."""
    readings = dict.fromkeys(reading for path in paths for reading in readings_of(path, expand))
    picks: dict[str, str] = {}
    for reading in readings:
        parts = reading.split(".")
        fields = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        picks[f"{_TIME_FIELD_PREFIX}{len(picks)}__"] = ";".join(fields) + "?"
    return picks


def is_read_for_times(name: str) -> bool:
    """Tell whether a name is one from `picks_of_times`, which no batch has."""
    return name.startswith(_TIME_FIELD_PREFIX)
