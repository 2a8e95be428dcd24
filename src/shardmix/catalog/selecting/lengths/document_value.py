"""The per-sample value of a token count, which sees the labels and masks beside a document too."""

import itertools
from collections.abc import Callable, Container, Mapping
from typing import Any

from shardmix.catalog.selecting.tokens.stored import document_of
from shardmix.catalog.selecting.values import Derived
from shardmix.formats.base import Rows


class DocumentValue(Derived):
    """A value that is worked out from a `Document`. `beside` has the stored choices of each of its other fields."""

    beside: dict[str, list[str]]
    is_text: bool
    _stored_beside: frozenset[str]

    def __new__(
        cls,
        path: str,
        choices: list[str],
        compute: Callable[[list[Any]], list[Any]],
        beside: dict[str, list[str]],
        is_text: bool,
    ) -> "DocumentValue":
        value = super().__new__(cls, path, choices, compute, nested=False)
        assert isinstance(value, DocumentValue)
        value.beside, value.is_text = beside, is_text
        stored = list(itertools.chain(*beside.values()))
        value._stored_beside = frozenset([*stored, *map(str.lower, stored)])
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return DocumentValue, (str(self), self.choices, self.compute, self.beside, self.is_text)

    @property
    def reads(self) -> list[str]:
        return [*self.choices, *itertools.chain(*self.beside.values())]

    def source_in(self, fields: Mapping[str, Any], has_rows: bool) -> Any:
        content = super().source_in(fields, has_rows)
        if self._stored_beside.isdisjoint(fields):
            return content
        beside = {
            name: fields[field] for name, field in self._chosen_beside(fields, has_rows).items()
        }
        return document_of(content, beside, self.is_text)

    def sources_in(self, rows: Rows, fields: Container[str]) -> list[Any]:
        contents, chosen = (
            super().sources_in(rows, fields),
            self._chosen_beside(fields, has_rows=True),
        )
        if not chosen:
            return contents
        columns = [rows.values(field, compact=True) for field in chosen.values()]
        return [
            document_of(content, dict(zip(chosen, beside)), self.is_text)
            for content, *beside in zip(contents, *columns)
        ]

    def _chosen_beside(self, fields: Container[str], has_rows: bool) -> dict[str, str]:
        """Return the stored field of each of the labels and masks that are among these fields."""
        chosen = {}
        for name, choices in self.beside.items():
            present = [
                choice
                for choice in (choices if has_rows else map(str.lower, choices))
                if choice in fields
            ]
            if present:
                chosen[name] = present[0]
        return chosen
