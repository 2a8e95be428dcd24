"""Decides which samples of a catalog are used, going by values that are computed for each sample.

- `values/` defines `SampleValue`, and gathers and caches values. All else builds on it.
- `measuring.py` reduces a value to an array for all samples of a catalog, also through a join.
- `selection.py` applies `where` and `split_by`, whose conditions are in `where/`.
- `holdout.py` then takes out the held-out samples, or keeps only those.
- `entries.py` then applies `expand`.
- `sample_set.py` has the forms that the result takes.
- `joins/` finds each sample's partner in other shards.
- `lengths/` measures samples for batching by length and for packing, and `tokens/` tokenizes them.
- `prepared.py` caches the large results of all these.
"""
