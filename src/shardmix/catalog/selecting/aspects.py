"""Aspect-ratio buckets of about equal area."""

import math

from shardmix.config.subset import Aspect


class AspectBuckets:
    """The buckets of `split_by: aspect`: which one an image goes to, and the size that each has."""

    def __init__(self, aspect: Aspect) -> None:
        self._multiple = aspect.multiple
        self._ratios = {
            name: float(name.split(":")[0]) / float(name.split(":")[1]) for name in aspect.ratios
        }

    def nearest(self, height: float, width: float) -> str:
        return min(
            self._ratios, key=lambda name: abs(math.log(width / height / self._ratios[name]))
        )

    def size(self, name: str, base: tuple[int, int]) -> tuple[int, int]:
        """The height and width of a bucket with the area of `base`."""
        height = math.sqrt(base[0] * base[1] / self._ratios[name])
        rounded = [
            max(1, round(side / self._multiple)) * self._multiple
            for side in (height, height * self._ratios[name])
        ]
        return rounded[0], rounded[1]
