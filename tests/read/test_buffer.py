"""The ReadBuffer against a dict of reference counts."""

import threading
from collections import Counter

import numpy as np
import pytest

from shardmix.errors import DataError, StorageError
from shardmix.formats.tables import BytesTable, SampleBlock
from shardmix.read.buffer import ReadBuffer
from shardmix.read.fields import Column
from shardmix.util.arrays import objects

pytestmark = pytest.mark.quick

COLUMNS = (Column("data", "data"),)
SIZE = 1000
SAMPLE_BYTES = SIZE + BytesTable.overhead(1)


def new_buffer(samples):
    return ReadBuffer(samples * SAMPLE_BYTES)


def data_of(sample):
    return str(sample).encode().ljust(SIZE)


def put(buffer, ids):
    ids = np.array(sorted(ids), np.int64)
    columns = {"data": objects([data_of(sample) for sample in ids])}
    buffer.put(SampleBlock(ids, BytesTable(ids, columns, np.full(len(ids), SIZE))), COLUMNS)


def taken(buffer, slots):
    tables, found = buffer.take(slots)
    for positions, _, table in tables:
        found.update(zip(positions.tolist(), table.values("data")))
    return [found[position] for position in range(len(slots))]


@pytest.mark.parametrize("seed", range(10))
def test_random_use_gives_each_sample_and_gives_all_room_back(seed):
    rng = np.random.default_rng(seed)
    buffer, corrupt = new_buffer(10_000), DataError("corrupt")
    chunks, references, arrived = [], Counter(), set()

    def deliver():
        ids, slots = chunks.pop(0)
        missing = set(buffer.missing_among(slots).tolist())
        assert missing == set(ids) - arrived
        ahead = {sample for sample in references if references[sample] and rng.random() < 0.3} - arrived
        buffer.request(np.array(sorted(missing), np.int64))
        buffer.fail(np.array([sample for sample in sorted(missing | ahead) if sample % 17 == 0], np.int64), corrupt)
        put(buffer, missing | ahead)
        arrived.update(missing | ahead)
        assert taken(buffer, slots) == [corrupt if sample % 17 == 0 else data_of(sample) for sample in ids]
        buffer.release(slots)
        references.subtract(ids)
        arrived.difference_update(sample for sample in ids if not references[sample])

    for number in range(1, 200):
        ids = rng.integers(0, 30 * (1 + seed) + number, rng.integers(1, 40))
        slots, new = buffer.want(ids)
        assert set(new.tolist()) == {sample for sample in ids.tolist() if not references[sample]} - arrived
        buffer.expect(new, np.full(len(new), SAMPLE_BYTES))
        buffer.schedule(slots, number)
        references.update(ids.tolist())
        chunks.append((ids.tolist(), slots))
        while len(chunks) > rng.integers(0, 8):
            deliver()
        if rng.random() < 0.05:
            buffer.reset()
            chunks.clear()
            references.clear()
            arrived.difference_update([sample for sample in arrived if sample % 17 == 0])
    while chunks:
        deliver()
    assert buffer.wait_for_room(10_000 * SAMPLE_BYTES)
    assert not buffer.wait_for_room(10_000 * SAMPLE_BYTES + 1)


def test_spares_stay_until_their_room_is_needed_and_wanted_samples_stay_even_then():
    buffer = new_buffer(100)
    for first in (0, 50):
        buffer.want(np.arange(first, first + 50))
        put(buffer, range(first, first + 50))
    buffer.reset()
    slots, new = buffer.want(np.arange(10))
    assert not len(new)
    assert buffer.wait_for_room(90 * SAMPLE_BYTES)
    assert not buffer.wait_for_room(91 * SAMPLE_BYTES)
    assert taken(buffer, slots) == list(map(data_of, range(10)))
    assert buffer.want(np.arange(100))[1].tolist() == list(range(10, 100))


def test_a_fetcher_waits_for_room_only_while_chunks_are_ready():
    buffer = new_buffer(10)
    slots, _ = buffer.want(np.arange(10))
    put(buffer, range(10))
    assert not buffer.wait_for_room(SAMPLE_BYTES)
    buffer.count_requested_chunks(1)
    threading.Timer(0.05, buffer.release, [slots]).start()
    assert buffer.wait_for_room(SAMPLE_BYTES)


def test_expired_spares_make_room_although_chunks_are_waiting():
    buffer = new_buffer(10)
    buffer.want(np.arange(10))
    put(buffer, range(10))
    buffer.reset()
    buffer.count_requested_chunks(1)
    threading.Timer(0.05, buffer.expire_spares).start()
    assert buffer.wait_for_room(10 * SAMPLE_BYTES)


def test_closing_ends_the_wait_for_a_sample():
    buffer = new_buffer(10)
    slots, _ = buffer.want(np.arange(3))
    threading.Timer(0.05, buffer.close).start()
    with pytest.raises(StorageError, match="reading was stopped"):
        buffer.take(slots)
