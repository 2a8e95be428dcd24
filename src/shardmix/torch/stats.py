"""A Loader's totals, kept in the main process from the report that comes with each batch."""

from collections import Counter

from shardmix.mixture.mixture import Mixture
from shardmix.process.pipeline import BatchReport
from shardmix.process.substitution import check_substitutions
from shardmix.storage.base import DAMAGE_TOPIC, warn_once

_TOTALS = (
    "batches",
    "samples",
    "substitutions",
    "damaged_shards",
    "missing_fields",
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


class LoaderStats:
    """Adds up the batches' reports, shows their warnings, and enforces `max_substitutions`."""

    def __init__(self, mixture: Mixture) -> None:
        self._max_substitutions = mixture.settings.max_substitutions
        self._counts_batches = mixture.spec.draw_unit == "batches"  # each is then of one subset
        self._counts: dict[str, float] = dict.fromkeys(_TOTALS, 0)
        self._samples: Counter[str] = Counter()
        self._batches: Counter[str] = Counter()
        self._corrupt_shards: set[str] = set()
        self._substituted: Counter[int] = Counter()  # by epoch

    def record(self, report: BatchReport, waited: float, epoch: int) -> None:
        """Count a batch of this epoch, for which the user has `waited` so many seconds."""
        for topic, message in report.warnings:
            if topic.startswith(DAMAGE_TOPIC):
                self._corrupt_shards.add(topic.removeprefix(DAMAGE_TOPIC))
            warn_once(topic, message)
        if substituted := int(report.counts.get("substitutions", 0)):
            check_substitutions(self._substituted[epoch] + substituted, self._max_substitutions)
            self._substituted[epoch] += substituted
        counts = self._counts
        counts["batches"] += 1
        counts["seconds_waiting"] += waited
        for name, amount in report.counts.items():
            counts[name] += amount
        self._samples.update(report.delivered)
        if self._counts_batches and report.delivered:
            self._batches[report.delivered[0]] += 1

    def reset_substitutions(self) -> None:
        """Count substitutions anew, for an epoch that is started again."""
        self._substituted.clear()

    def totals(self, mixture: Mixture) -> dict[str, float]:
        """Return the totals so far, with the traffic and the corrupt shards of building the mix."""
        found_at_setup = {
            catalog.describe_shard(shard)
            for catalog in mixture.catalogs
            for shard in catalog.damaged
        }
        totals = dict(self._counts)
        totals["samples"] = self._samples.total()
        totals["damaged_shards"] = len(self._corrupt_shards | found_at_setup)
        totals["setup_requests"] = mixture.opener.traffic["requests"]
        totals["setup_bytes_fetched"] = mixture.opener.traffic["bytes_fetched"]
        subsets = sorted({*mixture.shown_names, *self._samples})
        totals |= {f"samples/{name}": self._samples[name] for name in subsets}
        if self._counts_batches:
            totals |= {f"batches/{name}": self._batches[name] for name in subsets}
        return totals
