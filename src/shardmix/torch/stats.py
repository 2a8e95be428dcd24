"""A Loader's totals, kept in the main process from the report that comes with each batch."""

from collections import Counter

from shardmix.mixture.cursor import Mix
from shardmix.process.pipeline import Report, check_substitutions
from shardmix.storage.base import warn_once

_TOTALS = (
    "batches",
    "samples",
    "substitutions",
    "damaged_shards",
    "retries",
    "requests",
    "bytes_fetched",
    "index_bytes_fetched",
    "bytes_from_cache",
    "seconds_reading",
    "seconds_decoding",
    "seconds_handing_over",
    "seconds_waiting",
)


class Books:
    def __init__(self, mix: Mix) -> None:
        self._mix, self._per_subset = mix, mix.settings.per_subset
        self._counts: dict[str, float] = dict.fromkeys(_TOTALS, 0)
        self._samples: Counter[str] = Counter()
        self._batches: Counter[str] = Counter()
        self._damaged: set[str] = set()
        self.substituted: Counter[int] = Counter()  # by epoch

    def record(self, report: Report, waited: float, epoch: int) -> None:
        for topic, message in report.warnings:
            if topic.startswith("damage "):
                self._damaged.add(topic.removeprefix("damage "))
            warn_once(topic, message)
        if substituted := int(report.counts.get("substitutions", 0)):
            check_substitutions(self.substituted[epoch] + substituted, self._mix.settings.max_substitutions)
            self.substituted[epoch] += substituted
        counts = self._counts
        counts["batches"] += 1
        counts["seconds_waiting"] += waited
        for name, amount in report.counts.items():
            counts[name] += amount
        self._samples.update(report.delivered)
        if self._per_subset and report.delivered:
            self._batches[report.delivered[0]] += 1

    def totals(self) -> dict[str, float]:
        blend = self._mix.blend()
        names = sorted({*blend.spec.names, *self._samples})
        at_first_use = {part.catalog.place(shard) for part in blend.parts for shard in part.catalog.damaged}
        totals = self._counts | {"samples": self._samples.total(), "damaged_shards": len(self._damaged | at_first_use)}
        totals |= {f"setup_{name}": self._mix.traffic[name] for name in ("requests", "bytes_fetched")}
        totals |= {f"samples/{name}": self._samples[name] for name in names}
        return totals | {f"batches/{name}": self._batches[name] for name in names if self._per_subset}
