"""The per-sample values that measure a field's length or count its tokens."""

import abc
import io
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from shardmix.catalog.selecting.tokens.stored import document_of, stored_ids
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.catalog.selecting.values.arrays import Unusable, scalar_or_none
from shardmix.catalog.selecting.values.base import FieldBlock, FieldValue
from shardmix.catalog.selecting.values.value_files import WITH_UNUSABLE
from shardmix.config.storage import Limits
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import ShardFormat
from shardmix.util.containers import NoSound, open_container, video_seconds, video_stream
from shardmix.util.extras import missing_extra
from shardmix.util.npy import is_npy, read_header
from shardmix.util.sound.arrays import is_sound_array
from shardmix.util.sound.files import packet_seconds, sound_seconds
from shardmix.util.text import describe_error, printable

_TOKENIZED_AT_ONCE = 512  # documents. The library's results take about 100 bytes for each token


class MeasuredLength(FieldValue):
    """A length that is measured from a field's content, and not stored as a number in a file.

    Args:
        cache_key: As for `SampleValue`.
        choices: The fields, best first.
        nested: Whether a choice may go on to keys inside a field.
        has_fallback: Whether other shards may give the length instead. A field without a length is
            then `Unusable`, since it must not pass for an absent one, and since its corruption is
            an error only if that field is the one used.
    """

    def __init__(
        self, cache_key: str, choices: list[str], nested: bool, has_fallback: bool
    ) -> None:
        if has_fallback:
            cache_key += WITH_UNUSABLE
        super().__init__(cache_key, choices, nested and not has_fallback)
        self._has_fallback = has_fallback

    @abc.abstractmethod
    def measure(self, contents: list[Any]) -> list[Any]:
        """Return each content's length, None if it has none, or a `DataError`."""

    def from_contents(self, contents: list[Any]) -> list[Any]:
        lengths = self.measure(contents)
        return list(map(_length_or_unusable, lengths)) if self._has_fallback else lengths


def _length_or_unusable(length: Any) -> Any:
    if isinstance(length, DataError):
        return Unusable(str(length))
    return Unusable() if length is None else length


class FieldLength(MeasuredLength):
    """A number itself, the entries of a list or of an array's first axis, or a sound's seconds.

    A video has the seconds of its sound, or if it is mute those of its frames.

    Args:
        setting: The field's name in the settings, for messages.
        raw: Measure as `raw_lengths` asks.
    """

    def __init__(
        self, cache_key: str, choices: list[str], *, has_fallback: bool, setting: str, raw: bool
    ) -> None:
        super().__init__(cache_key, choices, nested=True, has_fallback=has_fallback)
        self._setting = setting
        self._is_raw = raw

    def measure(self, contents: list[Any]) -> list[Any]:
        return list(map(self._length_of, contents))

    def _length_of(self, content: Any) -> Any:
        if isinstance(content, list | memoryview):
            if not self._is_raw:
                self._refuse_texts_and_records(content)
            return len(content)
        if isinstance(content, np.ndarray) and content.ndim:
            return len(content)
        if not (isinstance(content, bytes) or is_sound_array(content)):
            return scalar_or_none(content)
        try:
            if not isinstance(content, bytes):
                return sound_seconds(content)
            if is_npy(content):
                shape, _ = read_header(io.BytesIO(content))
                return shape[0]
            return self._seconds_of(content)
        except ImportError as error:
            raise missing_extra("audio", "the length of a sound", error) from None
        except Exception as error:  # decoders raise all kinds
            return DataError(
                f"it is corrupt, or is neither a sound nor an array ({describe_error(error)})"
            )

    def _seconds_of(self, data: bytes) -> float:
        try:
            return packet_seconds(data) if self._is_raw else sound_seconds(data)
        except NoSound:
            with open_container(data) as container:
                return video_seconds(container, video_stream(container))

    def _refuse_texts_and_records(self, content: Any) -> None:
        """Refuse to count a list's entries if each may stand for any number of tokens."""
        entry = content
        while isinstance(entry, list):
            entry = next((inner for inner in entry if inner is not None), None)
        if isinstance(entry, str | dict):
            entries = "texts" if isinstance(entry, str) else "messages or other records"
            raise ConfigError(
                f"{printable(self._setting)} is a list of {entries}, and their number is not a "
                "length in tokens. Name a field with each sample's token count or its ids. To go "
                "by the number of entries, set raw_lengths: true"
            )


class TokenCount(MeasuredLength):
    """The number of tokens that `pack` takes from a document.

    Args:
        tokenizer: The same that later fills the rows.
        beside: For each kind of labels or mask, the fields that may hold it, best first. They
            affect the count, since padding is left out.
    """

    def __init__(
        self,
        cache_key: str,
        choices: list[str],
        *,
        has_fallback: bool,
        tokenizer: Tokenizer,
        beside: dict[str, list[str]],
    ) -> None:
        super().__init__(cache_key, choices, nested=False, has_fallback=has_fallback)
        self._tokenizer = tokenizer
        self._beside = beside

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        beside = self._fields_beside(stored, shard_format)
        return [*super().fields(stored, shard_format), *beside.values()]

    def contents(self, block: FieldBlock) -> list[Any]:
        contents = super().contents(block)
        fields = self._fields_beside(block.fields, block.format)
        if not fields:
            return contents
        columns = [block.columns.values(field, compact=True) for field in fields.values()]
        return [
            document_of(content, dict(zip(fields, beside)), self._tokenizer.takes_text)
            for content, *beside in zip(contents, *columns)
        ]

    def measure(self, contents: list[Any]) -> list[Any]:
        counts = []
        for start in range(0, len(contents), _TOKENIZED_AT_ONCE):
            for ids in self._tokenizer.ids(contents[start : start + _TOKENIZED_AT_ONCE]):
                counts.append(ids if isinstance(ids, DataError) else len(ids))
        return counts

    def outside_vocabulary(
        self, sample: Mapping[str, Any], shard_format: ShardFormat
    ) -> str | None:
        """Say which stored id of a sample the tokenizer does not have. Counting does not look."""
        if self._tokenizer.vocabulary_size is None:
            return None
        fields = super().fields(list(sample), shard_format)
        ids = stored_ids(sample[fields[0]]) if fields else ()
        return None if isinstance(ids, DataError) else self._tokenizer.problem_with(ids)

    def ids_of(self, sample: Mapping[str, Any], shard_format: ShardFormat, limits: Limits) -> Any:
        """Return the ids that are counted in a sample that has been read, or None or an error."""
        [document] = self.contents(FieldBlock.of_samples([sample], shard_format, limits))
        if document is None or isinstance(document, DataError):
            return document
        return self._tokenizer.ids([document])[0]

    def _fields_beside(self, stored: Container[str], shard_format: ShardFormat) -> dict[str, str]:
        """Return the stored field for each kind of labels or mask that a sample has."""
        fields: dict[str, str] = {}
        for kind, choices in self._beside.items():
            for choice in choices:
                field = shard_format.stored_name(choice)
                if field in stored:
                    fields.setdefault(kind, field)
        return fields
