"""Reads the bytes of planned samples, and hands them over as `RawBatch`es.

Read the files in this order:

1. `batches.py` has the `BatchReader`, which ties all the others together.
2. `shards.py` numbers the shards of a mix, which gives every stored sample an id.
3. `chunks.py` holds a few planned batches, as lists of ids. `joining.py` adds a list for each join.
4. `buffer.py` has the `ReadBuffer`, in which fetched samples wait. `budget.py` sets its size.
5. `prefetch.py` has the thread that fills the buffer, by the `Fetcher`s of `fetcher.py`:
   - `ranges.py` makes range requests to remote shards that have an index.
   - `scans.py` moves cursors through the shards that cannot be read by an index.
6. `local.py` reads indexed shards on a local disk. It needs no buffer.
7. `parsing.py` gives a batch its last touches.
"""
