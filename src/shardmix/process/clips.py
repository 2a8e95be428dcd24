"""Chooses the stretch of time that the sounds and videos of one sample are cut to.

In a subset with clips, the decoders of `audio` and `video` read only what gives a file's duration,
and return an `OpenMedia`. A `ClipCutter` then sees all of a sample's recordings, chooses one start
for them, and has each decode just its clip.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.selecting.values.entry_values import (
    EntryValues,
    content_of_file,
    find_values,
    seconds_of,
)
from shardmix.config.clips import RANDOM, is_path
from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.plan.randomness import key_of
from shardmix.process.context import DecodeContext
from shardmix.read.fields import Column
from shardmix.read.raw_batch import NULL
from shardmix.util.arrays import Floats
from shardmix.util.text import printable

CLIP = "__clip__"


class Clip(NamedTuple):
    """A stretch of a recording, in seconds. Without a length it goes on to the end."""

    start: float = 0.0
    seconds: float | None = None


class OpenMedia(ABC):
    """A sound or a video that is open, and not yet decoded.

    Attributes:
        context: Its field's settings.
        seconds: Its duration.
    """

    context: DecodeContext
    seconds: float

    def frame_times(self) -> Floats | None:
        """Return when each frame is shown, if it is a video."""
        return None

    def seconds_of_frames(self, starts: Floats, is_alone: bool) -> Floats | None:
        """Return how long the frames that its options ask for last from each start, if they say.

        Args:
            starts: Times in seconds.
            is_alone: True if nothing else gives the clip a length.
        """
        return None

    @abstractmethod
    def latest_start(self, seconds: Floats) -> Floats:
        """Return the last time from which a clip of each length is whole. It may be negative."""

    @abstractmethod
    def steps_per_second(self) -> float:
        """Return its rate of samples or frames."""

    @abstractmethod
    def cut(self, clip: Clip) -> Any:
        """Return the field's value for a clip."""


class _StoredTimes:
    """Looks up the times that one entry of a sample stores."""

    def __init__(self, stored: Mapping[Column, Any], expand: str | None, limits: Limits) -> None:
        self._fields = {column.field: (column, value) for column, value in stored.items()}
        self._expand = expand
        self._limits = limits
        self._contents: dict[str, Any] = {}

    def values_at(self, path: str) -> EntryValues:
        return find_values(path, self._expand, self._fields, self._content_of)

    def seconds(self, option: str, time: float | str, entry: int) -> float:
        """Return the value of an option in seconds, or raise `DataError`."""
        if not isinstance(time, str):
            return time
        seconds = seconds_of(self.values_at(time), entry)
        if seconds is None:
            holder = f"entry {entry}" if self._expand else "sample"
            raise DataError(
                f"{option} names the value {printable(time)!r}, but the {holder} has no number of "
                "seconds there"
            )
        return seconds

    def _content_of(self, field: str) -> Any:
        column, value = self._fields[field]
        if column.of_row:
            return None if value is NULL else value
        if field not in self._contents:
            self._contents[field] = content_of_file(field, value, self._limits)
        return self._contents[field]


class ClipCutter(NamedTuple):
    """Cuts the recordings of a subset's samples."""

    evaluation: bool  # then a random clip is the one in the middle
    expand: str | None  # the subset's setting
    limits: Limits

    def choose(
        self,
        values: Mapping[Column, Any],
        stored: Mapping[Column, Any],
        seed: int,
        entry: int | None,
    ) -> dict[OpenMedia, Clip]:
        """Return the clip of each recording among a sample's values.

        A recording whose kind has no `start` begins with the first that has one.

        Args:
            values: What the decoders have returned.
            stored: The sample's fields as the shard has them.
            seed: Seeds a random start.
            entry: The sample's entry under `expand`, or else 0. None leaves all recordings whole.
        """
        recordings = [recording for value in values.values() for recording in _recordings_in(value)]
        if entry is None or not any(each.context.kind.has_clip for each in recordings):
            return dict.fromkeys(recordings, Clip())
        starts = [recording.context.kind.start for recording in recordings]
        usual_start = next((start for start in starts if start is not None), 0.0)
        by_start: dict[float | str, list[OpenMedia]] = {usual_start: []}
        for recording, start in zip(recordings, starts):
            by_start.setdefault(usual_start if start is None else start, []).append(recording)

        times = _StoredTimes(stored, self.expand, self.limits)
        look_up = functools.partial(times.seconds, entry=entry)
        clips: dict[OpenMedia, Clip] = {}
        for start, together in by_start.items():
            clips |= self._clips_from(start, together, look_up, seed)
        return clips

    def count_entries(self, stored: Mapping[Column, Any], paths: list[str]) -> int:
        """Return for how many entries a sample has a time at any of some paths."""
        times = _StoredTimes(stored, self.expand, self.limits)
        found = [times.values_at(path) for path in paths]
        counts = [len(values) for values in found if isinstance(values, list)]
        has_no_entries = self.expand and any(values is None for values in found)
        return max(counts, default=0 if has_no_entries else 1)

    def _clips_from(
        self,
        start: float | str,
        recordings: list[OpenMedia],
        look_up: Callable[[str, float | str], float],
        seed: int,
    ) -> dict[OpenMedia, Clip]:
        """Return the clips of recordings that begin together."""
        first = 0.0 if start == RANDOM else look_up("start", start)
        given = [_given_seconds(recording, first, look_up) for recording in recordings]
        if start == RANDOM:
            first = self._draw_start(recordings, given, seed)
        lengths = _lengths_from(np.array([first]), recordings, given)
        if lengths is None:
            return dict.fromkeys(recordings, Clip(first))
        return {each: Clip(first, float(length[0])) for each, length in zip(recordings, lengths)}

    def _draw_start(
        self, recordings: list[OpenMedia], given: list[float | None], seed: int
    ) -> float:
        """Draw a frame, or else a sample of sound, from which all clips are whole. Or return 0."""
        all_times = (recording.frame_times() for recording in recordings)
        frame_times = next((times for times in all_times if times is not None), None)
        starts = np.zeros(1) if frame_times is None else frame_times
        lengths = _lengths_from(starts, recordings, given)
        if lengths is None:
            return 0.0
        limits = [each.latest_start(length) for each, length in zip(recordings, lengths)]
        latest = np.minimum.reduce(limits)
        if frame_times is None:
            rate = recordings[0].steps_per_second()
            return self._draw(math.floor(latest[0] * rate + 1e-6) + 1, seed) / rate
        possible = frame_times[frame_times <= latest + 1e-9]
        return float(possible[self._draw(len(possible), seed)]) if len(possible) else 0.0

    def _draw(self, count: int, seed: int) -> int:
        """Return a number below `count`, which tells nothing about the crop that `seed` gives."""
        count = max(1, count)
        return (count - 1) // 2 if self.evaluation else key_of(seed, "clip") % count


def _given_seconds(
    recording: OpenMedia, start: float, look_up: Callable[[str, float | str], float]
) -> float | None:
    """Return the length that a recording's `seconds` or `end` gives it."""
    kind = recording.context.kind
    if kind.seconds is not None:
        seconds = look_up("seconds", kind.seconds)
    elif kind.end is not None:
        seconds = look_up("end", kind.end) - start
    else:
        return None
    if seconds <= 0:
        raise DataError(f"its clip from {start:g} s has a length of {seconds:g} s")
    return seconds


def _lengths_from(
    starts: Floats, recordings: list[OpenMedia], given: list[float | None]
) -> list[Floats] | None:
    """Return the length of each recording's clip from each start, or None if none has one.

    A recording whose options give no length has the longest of the others.
    """
    for is_alone in (False, True):
        lengths = [
            np.full(len(starts), seconds) if seconds else each.seconds_of_frames(starts, is_alone)
            for each, seconds in zip(recordings, given)
        ]
        if known := [length for length in lengths if length is not None]:
            longest = np.maximum.reduce(known)
            return [longest if length is None else length for length in lengths]
    return None


def cut_recordings(value: Any, clips: Mapping[OpenMedia, Clip]) -> Any:
    """Return a field's value, with the decoded clip in place of each recording."""
    if isinstance(value, OpenMedia):
        _check_fit(value, clips[value])
        return value.cut(clips[value])
    if type(value) is list and any(_recordings_in(value)):
        return [cut_recordings(entry, clips) for entry in value]
    return value


def start_and_length(clips: Mapping[OpenMedia, Clip]) -> Floats:
    """Return a sample's `CLIP`: the first start, and the longest clip that is there from it."""
    start = next(iter(clips.values()), Clip()).start
    lengths = [
        min(clip.seconds or math.inf, recording.seconds - start)
        for recording, clip in clips.items()
        if clip.start == start
    ]
    return np.array([start, max(lengths, default=0.0)])


def _check_fit(recording: OpenMedia, clip: Clip) -> None:
    """Raise if a clip lies after the end, or lacks part of a fixed length without `pad`."""
    kind = recording.context.kind
    lasts = f"it lasts {recording.seconds:g} s"
    if clip.start and clip.start >= recording.seconds:
        raise DataError(f"{lasts}, and its clip starts at {clip.start:g} s")
    has_fixed_length = kind.seconds is not None and not is_path(kind.seconds)
    if not has_fixed_length or recording.context.pads:
        return
    [latest] = recording.latest_start(np.array([clip.seconds]))
    if clip.start > latest + 0.5 / recording.steps_per_second():
        from_start = f" from {clip.start:g} s" if clip.start else ""
        raise DataError(
            f"{lasts}, which is too short for seconds: {clip.seconds:g}{from_start}. Set pad: true "
            "to get what it has and its length, or leave out short files by where"
        )


def _recordings_in(value: Any) -> Iterator[OpenMedia]:
    """Yield a field's recording, or those in its lists of files."""
    if isinstance(value, OpenMedia):
        yield value
    elif type(value) is list:
        for entry in value:
            if not (entry is None or isinstance(entry, OpenMedia | list)):
                return  # so that a long list of numbers costs nothing
            yield from _recordings_in(entry)
