"""What is known about a subset's shards before training reads them.

`finding` lists the shards, `indexing` counts and indexes them, and `selecting` chooses among their
samples. `opening.py` runs these to make a `Catalog`, and `indexer.py` to write the shared index.
"""
