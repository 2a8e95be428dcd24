"""Finds each sample's partner in the shards of a join: the sample there that has the same key.

- `resolving.py` decides how a join's partners are found, and gives those of a shard.
- `shard_pairs.py` pairs the two sides' shards by their names.
- `matching.py` matches keys, within a pair of shards or across all.
- `partner_files.py` keeps the matches in the shared index.
- `hidden_fields.py` refuses a join whose name is ambiguous.
"""

from shardmix.catalog.selecting.joins.matching import goes_by_status
from shardmix.catalog.selecting.joins.resolving import (
    files_for_index,
    goes_by_number,
    no_partner,
    partners_in,
    resolve,
    wrong_partner,
)

__all__ = [
    "files_for_index",
    "goes_by_number",
    "goes_by_status",
    "no_partner",
    "partners_in",
    "resolve",
    "wrong_partner",
]
