"""Aspect-ratio bucketing, with buckets of about equal area."""

import math

from shardmix.config.subset import Aspect


class AspectBuckets:
    """The buckets of `split_by: aspect`. Each is named by its ratio of width to height, as 4:3."""

    def __init__(self, aspect: Aspect) -> None:
        self._multiple = aspect.multiple
        self._ratios = {name: _parse_ratio(name) for name in aspect.ratios}

    def nearest(self, height: float, width: float) -> str:
        """Return the bucket whose ratio differs from an image's by the smallest factor."""

        def distance(name: str) -> float:
            return abs(math.log(width / height / self._ratios[name]))

        return min(self._ratios, key=distance)

    def size(self, name: str, base: tuple[int, int]) -> tuple[int, int]:
        """Return a bucket's height and width, which give it about the area of `base`."""
        ratio = self._ratios[name]
        height = math.sqrt(base[0] * base[1] / ratio)
        return self._round(height), self._round(height * ratio)

    def _round(self, side: float) -> int:
        return max(1, round(side / self._multiple)) * self._multiple


def _parse_ratio(name: str) -> float:
    width, height = name.split(":")
    return float(width) / float(height)
