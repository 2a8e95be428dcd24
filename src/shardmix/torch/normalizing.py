"""The Loader's option `normalize`: makes the photos in a finished batch floats, where they lie.

Photos go by their names, which each batch's report lists. Their shape and type would not tell them
from a mask or an array that a transform has made.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from shardmix.config.decoding import PHOTO_KINDS
from shardmix.config.normalize import Normalize
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.torch.containers import entries_of, with_entries
from shardmix.util.allocator import ArrayRecycler
from shardmix.util.text import first_few, printable

_CACHED_VALUES = 2**17  # so many floats stay in the processor's cache between two steps
_VIDEO_AXES = 4
_NAME_THE_FIELDS = 'as in normalize={"mean": ..., "std": ..., "fields": ["pixel_values"]}'


class Normalizer:
    """Normalizes the photos and videos in the batches of one Loader.

    Args:
        options: The Loader's option.
        settings: The settings of the mix.
    """

    def __init__(self, options: Normalize, settings: Settings) -> None:
        if not options.fields and not any(_may_have_photos(settings, s) for s in settings.subsets):
            raise ConfigError(
                "Loader: normalize is for fields of the kinds rgb and video, and the mix decodes "
                "none. Set decode or resize on the Mixer. If a function of yours makes the "
                f"pictures, name them, {_NAME_THE_FIELDS}"
            )
        self._fields = options.fields
        self._settings = settings
        mean = torch.tensor(options.mean, dtype=torch.float64, device="cpu").view(3, 1, 1)
        std = torch.tensor(options.std, dtype=torch.float64, device="cpu").view(3, 1, 1)
        self._coefficients = torch.stack([1 / (255 * std), -mean / std]).float()
        self._on_device: dict[torch.device, torch.Tensor] = {}  # copies of the coefficients
        self._memory = ArrayRecycler()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}

    def normalized(self, batch: Any, decoded: Collection[str]) -> Any:
        """Return a batch with its photos as float32.

        Args:
            batch: What `collate` or `collate_fn` has returned.
            decoded: The fields that were decoded as `rgb` or `video` for it.
        """
        names: Collection[str | int] = self._fields or decoded
        if not names:
            return batch
        found: list[str | int] = []
        batch = self._search(batch, names, found)
        if decoded and not found:
            listed = first_few(sorted(repr(name) for name in names))
            raise ConfigError(
                f"normalize finds none of the fields {listed} in the batch. If transform, collate "
                "or collate_fn has moved the photos, give their new names or their places in a "
                f"tuple, {_NAME_THE_FIELDS}"
            )
        return batch

    def _search(
        self,
        value: Any,
        names: Collection[str | int],
        found: list[str | int],
        found_above: Collection[str] = (),
    ) -> Any:
        """Normalize the entries that have one of these names, at any depth, and add to `found`.

        A name that an outer container has too may be just a key of the samples' JSON here.
        """
        entries = entries_of(value)
        if entries is None:
            return value
        # A place means one in the batch itself, and not in each of the lists within it.
        inner_names = [name for name in names if isinstance(name, str)]
        found_so_far = [name for name in inner_names if name in entries or name in found_above]
        changed = {}
        for key, entry in entries.items():
            if key in names and (key not in found_above or _holds_tensor(entry)):
                found.append(key)
                changed[key] = self._field(key, entry, *self._extents(key, entries))
            else:
                changed[key] = self._search(entry, inner_names, found, found_so_far)
        return with_entries(value, changed)

    def _extents(self, name: str | int, fields: Mapping[Any, Any]) -> tuple[Any, Any]:
        """Return a field's lengths and sizes before `pad`, or None for those that are not needed.

        A fill that the user has chosen is a colour, and is normalized like any pixel.
        """
        if not self._settings.pad or name in self._settings.fills:
            return None, None
        sizes = fields.get(f"{name}_sizes") if self._settings.pads_pictures else None
        return fields.get(f"{name}_lengths"), sizes

    def _field(self, name: str | int, value: Any, lengths: Any, sizes: Any) -> Any:
        """Normalize a tensor of photos, or each one in some lists."""
        if value is None or isinstance(value, bytes | str):  # from a subset that has no photo here
            return value
        if not isinstance(value, torch.Tensor):
            entries = entries_of(value)
            if entries is None and not isinstance(value, list | tuple):
                raise _not_a_photo(name, f"a {type(value).__name__}")
            changed = {
                key: self._field(name, entry, _entry(lengths, key), _entry(sizes, key))
                for key, entry in (entries or {}).items()
            }
            return with_entries(value, changed) if changed else value
        if value.dtype != torch.uint8 or value.ndim < 3 or value.shape[-3] != 3:
            dtype = str(value.dtype).removeprefix("torch.")
            raise _not_a_photo(name, f"{dtype} {list(value.shape)}")
        floats = self._to_floats(value)
        if lengths is not None or sizes is not None:
            floats.masked_fill_(_is_padding(value, lengths, sizes), 0)
        return floats

    def _to_floats(self, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.is_cpu and pixels.numel():
            return self._to_floats_in_chunks(pixels)
        if pixels.device not in self._on_device:
            self._on_device[pixels.device] = self._coefficients.to(pixels.device)
        scale, shift = self._on_device[pixels.device]
        return torch.addcmul(shift, pixels, scale)

    def _to_floats_in_chunks(self, pixels: torch.Tensor) -> torch.Tensor:
        """Convert and scale a few planes at a time, since the CPU has no kernel that does both."""
        floats = torch.from_numpy(self._memory.empty(pixels.shape, np.float32))
        area = pixels.shape[-2:].numel()
        sources = pixels.reshape(-1, 3, area)
        targets = floats.view(-1, 3, area)
        count = max(1, _CACHED_VALUES // area)
        for channel, (scale, shift) in enumerate(self._coefficients.view(2, 3).T):
            factor = scale.item()
            chunks = zip(sources[:, channel].split(count), targets[:, channel].split(count))
            for source, target in chunks:
                target.copy_(source)
                torch.add(shift, target, alpha=factor, out=target)
        return floats


def _may_have_photos(settings: Settings, subset: str) -> bool:
    kinds = (settings.for_samples_of(subset).decode or {}).values()
    return settings.has_geometry(subset) or any(k.name in ("auto", *PHOTO_KINDS) for k in kinds)


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    return any(map(_holds_tensor, (entries_of(value) or {}).values()))


def _entry(extents: Any, key: Any) -> Any:
    return None if extents is None else extents[key]


def _is_padding(pixels: torch.Tensor, lengths: Any, sizes: Any) -> torch.Tensor:
    """Return a mask [..., 1, H, W] of what `pad` has added. Nothing is read back from the device.

    Only black pixels count, since `collate` may have moved or blended the pictures afterwards.

    Args:
        pixels: Photos [..., 3, H, W], or videos [..., T, 3, H, W].
        lengths: The number of frames [...] of each video, or None.
        sizes: The height and width [..., 2] of each photo or video, or None.
    """
    is_beyond = torch.zeros((), dtype=torch.bool, device=pixels.device)
    if lengths is not None:
        frames = torch.as_tensor(lengths, device=pixels.device)
        if pixels.ndim >= frames.ndim + _VIDEO_AXES:
            is_beyond = _is_beyond(pixels, -_VIDEO_AXES, frames)
    if sizes is not None:
        heights, widths = torch.as_tensor(sizes, device=pixels.device).unbind(-1)
        is_beyond = is_beyond | _is_beyond(pixels, -2, heights) | _is_beyond(pixels, -1, widths)
    return is_beyond & (pixels.amax(-3, keepdim=True) == 0)


def _is_beyond(pixels: torch.Tensor, axis: int, stops: torch.Tensor) -> torch.Tensor:
    """Mark each sample's places from its stop on, along an axis that counts from the end."""
    places = torch.arange(pixels.shape[axis], device=pixels.device).view(-1, *[1] * (-axis - 1))
    return places >= stops.reshape(*stops.shape, *[1] * (pixels.ndim - stops.ndim))


def _not_a_photo(name: str | int, found: str) -> ConfigError:
    return ConfigError(
        f"normalize needs uint8 [..., 3, H, W], and the field {printable(repr(name))} is {found}. "
        "Have transform and collate keep that form, or normalize there. To leave out only this "
        f"field, name the others, {_NAME_THE_FIELDS}"
    )
