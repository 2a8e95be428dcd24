"""The setting `views`: turns each picture of a sample into one stack of crops for each view.

`ViewChooser` stands in for the `GeometryChooser`, and chooses a geometry for every crop. Then
`split` gives each picture a field for each view, whose crops all come from one decoding. The steps
after that see ordinary pictures with one more axis.
"""

import zlib
from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.config.decoding import Resize
from shardmix.config.views import View, name_in_view, view_of
from shardmix.errors import ConfigError
from shardmix.process.ambiguity import Ambiguity
from shardmix.process.geometry.chooser import FieldPicture, GeometryChooser
from shardmix.process.geometry.picture import Geometry
from shardmix.process.labels import FieldLabels
from shardmix.util.text import printable


class _ViewPlan(NamedTuple):
    name: str
    chooser: GeometryChooser
    size: Resize | None  # None stands for the sample's
    seeds: range  # one for each crop. They follow from the name, so no view changes another
    crops: slice  # its place among the crops of all views


class ViewChooser:
    """Chooses the crops of a subset's views.

    Args:
        views: The subset's views, with their defaults filled in.
        chooser: The one that the subset would have without views.
    """

    def __init__(self, views: Mapping[str, View], chooser: GeometryChooser) -> None:
        self._views: list[_ViewPlan] = []
        start = 0
        for name, view in views.items():
            in_bucket = chooser.has_aspect_buckets and view.resize is None
            of_view = chooser._replace(crop=view.crop, flip=view.flip, has_aspect_buckets=in_bucket)
            first_seed = zlib.crc32(name.encode()) << 32
            seeds = range(first_seed, first_seed + view.count)
            crops = slice(start, start + view.count)
            self._views.append(_ViewPlan(name, of_view, view.resize, seeds, crops))
            start = crops.stop

    def choose(
        self, fields: Sequence[FieldPicture], size: Resize | None, seed: int
    ) -> list[Geometry]:
        """Return the geometries of all pictures for the first crop, then the second, and so on."""
        geometries = []
        for view in self._views:
            for crop_seed in view.seeds:
                geometries += view.chooser.choose(fields, view.size or size, seed << 64 | crop_seed)
        return geometries

    def by_view(self, geometries: list[Geometry]) -> dict[str, list[Geometry]]:
        """Divide one picture's geometries among the views."""
        return {view.name: geometries[view.crops] for view in self._views}

    def split(
        self, field: FieldPicture, geometries: list[Geometry]
    ) -> list[tuple[FieldPicture, Geometry]]:
        """Return a picture for each view, with the geometry of its first crop.

        Args:
            field: One picture of a sample.
            geometries: Those of its crops in all views.
        """
        crops = _Crops(field, geometries)
        views = []
        for view in self._views:
            column = field.column._replace(name=name_in_view(field.column.name, view.name))
            picture = field.picture._replace(decode=partial(crops.stacked, view.crops))
            views.append(
                (field._replace(column=column, picture=picture), geometries[view.crops][0])
            )
        return views

    def repeated(self, labels: FieldLabels) -> list[FieldLabels]:
        """Return labels that have no picture for each view, with the same values in every crop."""
        views = []
        for view in self._views:
            column = labels.column._replace(name=name_in_view(labels.column.name, view.name))
            values = np.stack([labels.values] * len(view.seeds))
            views.append(labels._replace(column=column, values=values))
        return views

    def renamed(self, values: Mapping[str, Any], names: Set[str]) -> dict[str, Any]:
        """Return a sample's values with those of these names once for each view."""
        result = {}
        for name, value in values.items():
            if name in names:
                for view in self._views:
                    result[name_in_view(name, view.name)] = _copy_of_lists(value)
            else:
                result[name] = value
        return result

    def check_name(self, name: str) -> None:
        """Refuse a stored field that would be taken for a view, or be replaced by one."""
        if any(view.name == view_of(name) for view in self._views):
            raise ConfigError(
                f"the field {printable(name)!r} ends in the name of a view, as only that view's "
                "crops may. Rename the view, or the field by the setting fields"
            )


class _Crops:
    """All crops of one picture. They are decoded together when the first view is asked for."""

    def __init__(self, field: FieldPicture, geometries: list[Geometry]) -> None:
        self._field = field
        self._geometries = geometries
        self._decoded: list[NDArray[Any]] = []

    def stacked(self, crops: slice, first_geometry: Geometry) -> NDArray[Any]:
        """Return some crops as one array. This is the `decode` of a view's picture."""
        if not self._decoded:
            try:
                self._decoded = self._field.picture.decode_all(self._geometries)
            except Ambiguity as ambiguity:  # whose cure must name the field, and not its view
                raise ambiguity.in_field(self._field.column) from None
        chosen = self._decoded[crops]
        # `np.stack` would keep the decoder's layout, whose channels are last.
        stack = np.empty((len(chosen), *chosen[0].shape), chosen[0].dtype)
        for target, crop in zip(stack, chosen):
            target[...] = crop
        return stack


def _copy_of_lists(value: Any) -> Any:
    """Copy a field's lists of files, since each view puts its crops into them."""
    return list(map(_copy_of_lists, value)) if type(value) is list else value
