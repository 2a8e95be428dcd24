"""Each sample's length, for batching by length and for packing.

- `source.py` reads from the settings which fields give the length, and names its cache key.
- `measures.py` has the `SampleValue`s that compute a length or count tokens.
- `loading.py` loads a shard's lengths, from its own fields or its partners'.
- `editions.py` decides whether cached lengths can be trusted.
"""

from shardmix.catalog.selecting.lengths.loading import Lengths
from shardmix.catalog.selecting.lengths.source import RAW, LengthSource

__all__ = ["RAW", "LengthSource", "Lengths"]
