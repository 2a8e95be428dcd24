"""Walks through a batch of any shape, since `collate` may return what it likes."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any


def entries_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's entries by key, place or attribute, or None if it is no container.

    A list of only bytes or strings counts as none, since it holds no tensor.
    """
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value))
    if isinstance(value, list | tuple):
        return None if set(map(type, value)) <= {bytes, str} else dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_entries(container: Any, entries: dict[Any, Any]) -> Any:
    """Return a copy of a container with new values for all that `entries_of` has returned."""
    if isinstance(container, list | tuple):
        build = getattr(container, "_make", type(container))  # a named tuple has `_make`
        return build(entries.values())
    if isinstance(container, MutableMapping):
        changed = copy.copy(container)
        for key, value in entries.items():
            changed[key] = value
        return changed
    if isinstance(container, Mapping):
        return entries
    changed = copy.copy(container)
    for name, value in entries.items():
        object.__setattr__(changed, name, value)  # the dataclass may be frozen
    return changed
