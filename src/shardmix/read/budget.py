"""How `buffer_bytes` is divided. The readers keep to it, and the report predicts from it."""

from dataclasses import dataclass

from shardmix.read.shards import Shards

CHUNK_SAMPLES = 2**14  # planned and located together: enough that numpy's work outweighs Python's
_SMALLEST_CHUNK = 2**22


@dataclass(frozen=True)
class Budget:
    """One process's limits, in bytes unless their names say samples."""

    offsets: int  # of shards that are entered in the middle
    pieces: int  # of remote sequential shards, fetched but not yet taken apart
    in_flight: int  # ranges that are being fetched, or are not yet cut into samples
    held: int  # samples that are fetched or on their way
    chunk: int  # the fetched samples of the batches that are handled together
    view: int  # those of the chunks that a request may take along
    chunk_samples: int
    view_samples: int  # enough to see the shuffle windows of the process's lanes whole, if `view` allows

    @classmethod
    def of(cls, shards: Shards, lanes: int, buffer_bytes: int) -> "Budget":
        """For a process that reads `lanes`. Local shards that can be entered are read on demand, and take none."""
        fetched = shards.sequential | shards.remote
        if not fetched.any():
            return cls(buffer_bytes // 2, 0, 0, 0, 0, 0, CHUNK_SAMPLES, 0)
        seeks, streams = int((~shards.sequential).any()), int((shards.sequential & shards.remote).any())
        ranges = int((~shards.sequential & shards.remote).any())
        side, held = buffer_bytes // 4 // max(1, seeks + ranges + streams), buffer_bytes * 3 // 4
        window_samples, window = int(shards.window.sum()), int(shards.window * fetched @ shards.sample_bytes)
        chunk = max(1, min(max(window * lanes // 8, _SMALLEST_CHUNK), held // 12))
        chunk_samples = max(1, min(CHUNK_SAMPLES, chunk * window_samples // window))
        return cls(
            offsets=side * seeks,
            pieces=side * streams,
            in_flight=side * ranges,
            held=max(1, held),
            chunk=chunk,
            view=held * 7 // 8 - chunk,
            chunk_samples=chunk_samples,
            # A window may start anywhere in a chunk, and those of rare subsets last longer by chance.
            view_samples=window_samples * lanes * 9 // 8 + chunk_samples,
        )
