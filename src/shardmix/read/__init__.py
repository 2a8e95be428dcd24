"""Reads the bytes of planned samples, and hands them over as `RawBatch`es.

Read the files in this order:

1. batches.py has the `BatchReader`, which ties all the others together.
2. shards.py numbers the shards of a mix, which gives every stored sample an id.
3. chunks.py holds a few planned batches as lists of ids. joining.py adds a list for each join.
4. buffer.py has the `ReadBuffer`, in which fetched samples wait. sample_states.py keeps its books,
   and budget.py sets its size.
5. prefetch.py has the thread that fills the buffer, by way of routing.py and a `Fetcher`:
   - ranges.py makes range requests to remote shards that have an index. locating.py looks the
     samples up, by way of index_records.py or index_pages.py and open_indexes.py. merging.py joins
     neighbours into one request.
   - scans.py decides how cursors move through all other shards. A `Scan` (scan.py) is one cursor's
     way through a section of a shard (scan_shards.py). A `ScanRunner` (scan_runner.py) moves it:
     inline_runner.py for tars, and pooled_runner.py for the other formats.
   lookahead_size.py tells it how far it has looked ahead. After a change of plan, trial.py keeps
   it from working far ahead.
6. delivery.py fills each batch (raw_batch.py) from the buffer, or from a local disk (local.py and
   open_files.py). fields.py says which fields it gets, and parsing.py finishes it.
   joined_rows.py is a quicker way for packed rows that all come from token files.
7. named_files.py then fetches the loose files that the batches' rows name.

These threads do the work, unless all shards are read straight from a local disk:

=========================  ===========================================  ==========================
Thread                     Work                                         Waits for
=========================  ===========================================  ==========================
shardmix-ahead             Plans, starts reads, and scans tars itself   Lookups, and room
shardmix-index             Loads index pages and footers                Storage
shardmix-fetch             Makes requests, and moves other cursors      Storage
shardmix-unpack, -decode   Turns fetched bytes into samples             Nothing
shardmix-take              Puts the next chunk's samples in order       Their arrival
shardmix-files             Reads loose files                            Storage
The consumer's             Fills batches, and reads substitutes         The next chunk
=========================  ===========================================  ==========================
"""
