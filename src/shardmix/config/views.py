"""The setting `views`: several crops of each picture, from one decoding."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from shardmix.config.decoding import Chance, Crop, Resize, ShortSide
from shardmix.config.model import Model
from shardmix.config.values import Count, named
from shardmix.util.text import printable

_NAME = re.compile(r"[\w-]+")


class View(Model):
    """Some crops that are drawn by the same settings. A key that is left out is the subset's."""

    count: Annotated[Count, Field(le=2**10)] = 1
    """How many crops are drawn."""
    resize: Resize | None = None
    """Their size. By default that of the subset, its aspect bucket or the batch's scale."""
    crop: Crop | None = None
    """Which part of the picture each keeps."""
    flip: Chance | None = None
    """The probability that each is flipped."""

    def with_defaults(self, crop: Crop | None, flip: float | None) -> "View":
        """Fill in the subset's `crop` and `flip`. Its size is left out, since that may vary."""
        defaults = {"crop": self.crop or crop, "flip": flip if self.flip is None else self.flip}
        return self.model_copy(update=defaults)


def _check_names(views: dict[str, View]) -> dict[str, View]:
    for name in views:
        if not _NAME.fullmatch(name):
            raise ValueError(f"the name {printable(name)!r} may have only letters, digits, _ and -")
    return views


def _refuse_keys_without_name(views: Any) -> Any:
    if isinstance(views, Mapping) and views.keys() & View.model_fields.keys():
        raise ValueError("give each view a name, as in {global: {count: 2, resize: 224}}")
    return named(views)


Views = Annotated[
    dict[str, View], BeforeValidator(_refuse_keys_without_name), AfterValidator(_check_names)
]


def name_in_view(field: str, view: str) -> str:
    """Return the name under which a batch has a field's crops for a view."""
    return f"{field}.{view}"


def view_of(name: str) -> str:
    """Return the part of a name in a batch that would be its view, or else an empty string."""
    _, dot, view = name.rpartition(".")
    return view if dot else ""


def refuse_unused_defaults(views: Mapping[str, View], beside: Mapping[str, Any]) -> None:
    """Refuse a `resize`, `crop` or `flip` among the keys beside `views` that no view takes."""
    for key in ("resize", "crop", "flip"):
        if views and key in beside and all(key in view.keys_set for view in views.values()):
            raise ValueError(
                f"{key} would do nothing, since pictures arrive only as views, and each view sets "
                "its own. Remove it, or set views: {} for none"
            )


def check_stackable(view: View, size: Resize | None, owner: str) -> None:
    """Refuse a view whose crops would differ in their shapes. `owner` names it in the message."""
    if view.count > 1 and view.crop and view.crop.is_random and isinstance(size, ShortSide):
        raise ValueError(
            f"{owner} has random crops that keep their shapes under resize: {{short}}, so they "
            "cannot be stacked. Give it one size, or make each crop a view with count: 1"
        )
