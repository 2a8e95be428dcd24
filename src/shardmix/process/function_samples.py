"""Makes the samples that the functions in a subset's `values` get.

They are picked and decoded as for a batch, but a picture keeps its size and is never flipped, and
no clip is cut from a sound or a video. No kinds are inferred for them: inference looks at the first
samples that `where` selects, and `where` may go by these very functions.
"""

import pickle
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from shardmix.catalog.value_functions import SampleMaker
from shardmix.config.clips import is_read_for_times
from shardmix.config.settings import Settings
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.process.clips import CLIP
from shardmix.process.geometry.chooser import FieldPicture
from shardmix.process.kinds import UnclearKind
from shardmix.process.labels import FieldLabels
from shardmix.process.sample_decoder import PreparedSample, SampleDecoder
from shardmix.read.fields import KEY, Column, FieldPicker, read_field
from shardmix.util.text import printable


class FunctionSamples:
    """The `SampleSource` of one subset, given the settings of the mix and the subset's name."""

    def __init__(self, settings: Settings, subset: str) -> None:
        # Packing tokens narrows `fields` to the document, and a function may need the others.
        changes = {"subsets": {subset: settings.subsets[subset]}, "pack": None}
        self._settings = settings.model_copy(update=changes)
        self._subset = subset

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        picker = FieldPicker(self._settings, self._subset, None, shard_format)
        return [column.field for column in picker.columns(tuple(stored))]

    def maker(self, shard_format: ShardFormat) -> SampleMaker:
        picker = FieldPicker(self._settings, self._subset, None, shard_format)
        decoder = SampleDecoder(
            self._settings, self._subset, inferred_kinds={}, evaluation=True, makes_views=False
        )
        # What a join may give to a batch is left out, and does not pass for an absent field.
        joined = {
            name
            for name, choices in picker.choices.items()
            if len(picker.choices_here(name)) < len(choices)
        }
        picked = [name for name in picker.choices if name not in joined]

        def make(stored: Mapping[str, Any]) -> _LazySample:
            fields = {
                column.name: _Stored(column, stored[column.field])
                for column in picker.columns(tuple(stored))
                if column.name not in (KEY, *joined) and not is_read_for_times(column.name)
            }
            return _LazySample(dict.fromkeys(picked) | fields, decoder)

        return make


class _Stored:
    """A field that has not been decoded."""

    __slots__ = ("column", "content")

    def __init__(self, column: Column, content: Any) -> None:
        self.column = column
        self.content = content

    def load(self) -> "_Stored":
        """Read the files that the field names, if there are any."""
        self.column, self.content = read_field(self.column, self.content)
        return self

    def for_decoding(self) -> Any:
        """Return the content, or a copy if a function could change it for the next one."""
        if isinstance(self.content, DataError):
            field = printable(self.column.field)
            raise DataError(f"the field {field!r} is corrupt: {self.content}")
        if isinstance(self.content, list | dict):
            return pickle.loads(pickle.dumps(self.content))  # several times as fast as deepcopy
        return self.content


class _LazySample(MutableMapping[str, Any]):
    """A sample whose fields are decoded on first use, so that a caption does not cost a picture."""

    def __init__(self, fields: dict[str, Any], decoder: SampleDecoder) -> None:
        self._fields = fields
        self._stored = [field for field in fields.values() if type(field) is _Stored]
        self._decoder = decoder

    def __getitem__(self, name: str) -> Any:
        field = self._fields[name]
        if type(field) is not _Stored:
            return field
        if field.load().content is None:
            return None
        if self._decoder.holds_labels(field.column):  # they need only their picture's header
            pictures = [other for other in self._stored if self._is_picture(other.load())]
            self._fields[name] = self._decode([field, *pictures], only=field.column)[name]
            return self._fields[name]
        together = [field]
        if self._is_picture(field):  # a mask is turned upright with its photo
            stored = [other.load() for other in self._fields.values() if type(other) is _Stored]
            together = list(filter(self._is_picture, stored))
        self._fields |= self._decode(together)
        return self._fields[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def __delitem__(self, name: str) -> None:
        del self._fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def _is_picture(self, field: _Stored) -> bool:
        return self._decoder.holds_picture(field.column, field.content)

    def _decode(self, fields: list[_Stored], only: Column | None = None) -> dict[str, Any]:
        stored = {field.column: field.for_decoding() for field in fields}
        try:
            sample = self._decoder.prepare(stored, size=None, seed=0, entry=None)
            sample = _with_only(sample, only) if only else sample
            self._decoder.decode_pictures(sample, _as_tensor)
        except UnclearKind as error:
            raise UnclearKind(f"no kinds are inferred for its samples, and {error}") from None
        return {name: value for name, value in sample.values.items() if name != CLIP}


def _with_only(sample: PreparedSample, column: Column) -> PreparedSample:
    """Return a sample in which only one field is left to decode."""
    kept = [i for i, field in enumerate(sample.pictures) if field.column == column]
    pictures = [sample.pictures[i] for i in kept]
    return sample._replace(pictures=pictures, geometries=[sample.geometries[i] for i in kept])


def _as_tensor(field: FieldPicture | FieldLabels, pixels: Any) -> Any:
    import torch  # the commands need it only for a function that looks at pictures

    return torch.from_numpy(pixels.copy())
