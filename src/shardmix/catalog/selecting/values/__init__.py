"""Per-sample values: what selections, joins and lengths go by. Each is computed once and cached.

- `base.py` defines `SampleValue`. Stored values and keys are in `stored.py`, what files' headers
  say in `headers.py` and `pictures.py`, and the user's functions in `functions.py`. Lengths and
  token counts are in `../lengths/`.
- `paths.py` finds the value that a setting names.
- `engine.py` computes values by going through a shard, and `from_files.py` those that look into
  the files which its rows name.
- `lookup.py` takes them from the index or the cache if it can, and runs the engine if not.
- `gathering.py` fills the cache with the values of functions beforehand, in processes.
"""

from shardmix.catalog.selecting.values.arrays import Unusable, Values
from shardmix.catalog.selecting.values.base import FieldValue, SampleValue
from shardmix.catalog.selecting.values.lookup import (
    Measure,
    Measured,
    keys_of,
    measure_shard,
    values_of,
)
from shardmix.catalog.selecting.values.paths import value_at, value_of
from shardmix.catalog.selecting.values.stored import KEY, SAMPLE_KEY, with_key_column

__all__ = [
    "KEY",
    "SAMPLE_KEY",
    "FieldValue",
    "Measure",
    "Measured",
    "SampleValue",
    "Unusable",
    "Values",
    "keys_of",
    "measure_shard",
    "value_at",
    "value_of",
    "values_of",
    "with_key_column",
]
