"""Records a shard's outline (see `catalog/outlines.py`), as `shardmix index` does for each."""

import contextlib
import itertools
from collections.abc import Generator, Mapping
from typing import Any

from shardmix.catalog.indexer import IndexJob
from shardmix.catalog.merge_check import indexed_fields
from shardmix.catalog.outlines import PLACEHOLDERS, Outline, SampleOutline, ValueOutline
from shardmix.catalog.selecting.keys import key_texts
from shardmix.catalog.shard_start import peek_at_fields, samples_from
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import WHOLE, OpenShard, Summary, is_list_of_integers
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.links import has_skipped_links
from shardmix.formats.offsets import Offsets
from shardmix.formats.registry import FORMATS
from shardmix.process.inference.array_rules import array_shapes_in
from shardmix.process.inference.value_outlines import facts_about
from shardmix.read.fields import Column
from shardmix.report import first_samples
from shardmix.report.first_samples import KEPT_GLANCES, LOOKED_AT, bytes_in, is_jpeg
from shardmix.storage.storage import Storage
from shardmix.util.images import holds_image

_MOST_GLANCED_BYTES = 2**22  # of a shard whose index does not list each sample's fields
_MOST_RUNS = 256  # of samples with the same fields
_MOST_SAMPLES = 64  # more than a mix needs, unless `where` leaves some out
_MOST_DECODED = 32  # images whose traits take their pixels
_AMPLE_BYTES = 2**23  # of the first few samples
# What reading a shard's start may take. Only that of a subset's first shard is sure to be of use.
_MOST_COST = 2**25
_MOST_COST_IF_LEADING = 2**29

Glances = Generator[Mapping[str, Any], None, None]


def record_outline(job: IndexJob, storage: Storage, index: Offsets) -> Outline:
    """Read a shard's start. What cannot be read is left out, for a mix to come across itself."""
    known = Summary(-1, index.summary.size, index.summary.stamp)
    shard = FORMATS[job.format].open(storage, job.url, known)
    glances, has_all_glances = _record_glances(job, storage, shard, index)
    most_bytes = _MOST_COST_IF_LEADING if job.is_leading else _MOST_COST
    sizes = None
    with contextlib.suppress(DataError):
        sizes = shard.column_sizes(most_bytes)
    samples = None
    has_all_samples = False
    if _cost_of_samples(job, shard, index.summary) <= most_bytes:
        samples, has_all_samples = _record_samples(job, storage, shard)
    return Outline(glances, has_all_glances, samples, has_all_samples, job.key, sizes)


def _record_glances(
    job: IndexJob, storage: Storage, shard: OpenShard, index: Offsets
) -> tuple[list[tuple[dict[str, str], int]], bool]:
    """Return the runs of samples with the same fields, and whether they cover the shard."""
    summary = index.summary
    if (placeholders := shard.placeholders()) is not None:
        names = {repr(value): name for name, value in PLACEHOLDERS.items()}
        glance = {field: names[repr(value)] for field, value in placeholders.items()}
        return [(glance, 1)] if summary.samples else [], True

    shard_format = FORMATS[job.format]
    most = LOOKED_AT
    samples: Glances
    if shard_format.fields_are_files and not summary.compression and WHOLE not in index.fields:
        samples = (dict.fromkeys(fields, b"") for _, fields in indexed_fields(index))
    else:
        samples = (fields for _, fields in peek_at_fields(shard_format, storage, job.url))
        affordable = _MOST_GLANCED_BYTES * summary.samples // max(1, summary.length)
        most = min(most, max(KEPT_GLANCES, affordable))

    runs: list[tuple[dict[str, str], int]] = []
    with contextlib.suppress(DataError, ConfigError), contextlib.closing(samples):
        for number, fields in enumerate(samples):
            if number == most or len(runs) == _MOST_RUNS:
                return runs, False
            glance = {field: _placeholder_name(value, number) for field, value in fields.items()}
            is_repeat = runs and list(runs[-1][0].items()) == list(glance.items())
            runs.append((glance, runs.pop()[1] + 1 if is_repeat else 1))
        return runs, not has_skipped_links(summary.notes)
    return runs, False


def _placeholder_name(value: Any, number: int) -> str:
    """Name the placeholder for a value of a sample. Of the later ones, only the fields matter."""
    if type(value) is bytes:
        return "bytes"
    if value is None or number >= KEPT_GLANCES:
        return "unknown"
    if is_list_of_integers(value):
        return "integers"
    return "arrays" if value == PLACEHOLDERS["arrays"] or array_shapes_in(value) else "plain"


def _columns_to_read(job: IndexJob, shard: OpenShard) -> list[str]:
    """Return the columns that may hold files or arrays, with the key if there are any such."""
    placeholders = shard.placeholders() or {}
    columns = [field for field, value in placeholders.items() if value in (b"", [[]])]
    needs_key = columns and job.key in placeholders and job.key not in columns
    return [*columns, job.key] if needs_key and job.key else columns


def _cost_of_samples(job: IndexJob, shard: OpenShard, summary: Summary) -> float:
    """Estimate the bytes that it takes to read the few samples which any mix would need."""
    if not FORMATS[job.format].reads_fields_separately:
        return first_samples.ENOUGH_SAMPLES * summary.length / max(1, summary.samples)
    columns = _columns_to_read(job, shard)
    if not columns or not summary.samples:
        return 0
    return shard.cursor(ScanOptions(pick=lambda _: columns), 0, 1).nbytes


def _record_samples(
    job: IndexJob, storage: Storage, shard: OpenShard
) -> tuple[list[SampleOutline], bool]:
    """Return the first samples, and whether they reach to the shard's next entry point."""
    shard_format = FORMATS[job.format]
    columns = _columns_to_read(job, shard)
    if shard_format.reads_fields_separately and not columns:
        return [], False
    outlines: list[SampleOutline] = []
    samples = samples_from(shard_format, storage, shard, lambda _: columns)
    with contextlib.suppress(DataError, ConfigError), contextlib.closing(samples):
        for position, (stored_key, fields) in samples:
            key = stored_key
            if not shard_format.stores_keys:
                [key] = key_texts([fields.get(job.key or "")])
            values = {
                field: _outline_of(job, storage, field, value) for field, value in fields.items()
            }
            outlines.append(SampleOutline(position, key, values))
            if _are_enough(outlines):
                return outlines, False
        return outlines, True
    return outlines, False


def _outline_of(job: IndexJob, storage: Storage, field: str, value: Any) -> ValueOutline | None:
    if value is None or isinstance(value, DataError):
        return None
    column = Column(field, field, of_row=not FORMATS[job.format].fields_are_files)
    facts = facts_about(column, value, storage.limits)
    return ValueOutline(bytes_in(value), is_jpeg(value), holds_image(field, value), facts)


def _are_enough(samples: list[SampleOutline]) -> bool:
    values = list(filter(None, itertools.chain(*(sample.values.values() for sample in samples))))
    nbytes = sum(value.nbytes for value in values)
    if len(samples) == _MOST_SAMPLES or nbytes >= first_samples.MOST_BYTES:
        return True
    if len(samples) < first_samples.MOST_SAMPLES:
        return len(samples) >= first_samples.ENOUGH_SAMPLES and nbytes >= _AMPLE_BYTES
    decoded = sum(value.holds_image and not value.is_jpeg for value in values)
    return nbytes >= first_samples.ENOUGH_BYTES or decoded >= _MOST_DECODED
