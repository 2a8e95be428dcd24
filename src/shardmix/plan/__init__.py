"""Decides which sample goes into which batch, by integer arithmetic alone: no I/O and no torch.

Any batch is computed directly from its number. So ranks never talk to each other, and resuming
replays nothing.

The plan counts *items*. An item is usually one sample, but it may be a packed row or a whole batch
of one bucket (see `Items` in mixture/items). Start reading at `Plan.batches` in plan.py, which
takes three steps:

1. Which subset does each entry come from? Each such choice is a *draw*. The draws are made once,
   into a table that repeats (draw_table.py). `Draws` (draws.py) looks up how often a subset was
   drawn before any batch.
2. Where in its subset's *pass* does the draw fall? A pass goes once through all items of a subset.
   `PassLocator` (positions.py) turns the count of earlier draws into a `PassPosition`. Batch g
   belongs to the virtual reader, or *lane*, g mod `lanes`, and each lane gets a contiguous *slice*
   of a large subset's pass (slices.py).
3. Which item is at that position? `Shuffle` (shuffle.py) permutes *blocks* of neighbouring items,
   so that reads are long, and then the items of each *window*, so that batches are mixed. Both are
   Feistel permutations (randomness.py), which can be evaluated at any one position. Blocks that
   are cut at row groups differ in length, and need a table (cut_blocks.py). Before all that, a
   pass lays the shards end to end in a new order (shard_lines.py).

An item that is not a sample gets its samples from a `Filler` (pools.py), which deals them anew in
each pass. buckets.py, packing.py and cutting.py have the arithmetic. Rows need the stored lengths,
so it is the reader that calls the fillers, through an `Expander` (mixture/items).

The other files can be read later:

- scattering.py makes a long block of buckets' batches out of short runs from many places.
- spec.py has the inputs, with weights.py for the shares and scales.py for multi-scale batches.
- epoch_draws.py puts the tables of the schedule's periods together into the draws of a stream.
- stop.py and epochs.py say where epochs end, and diagnostics.py warns of epochs that end early.
- tally.py counts what each subset has given in the whole run, and caps.py keeps that within
  `max_passes`.
- passes.py, intervals.py and carried.py keep an unfinished pass when a running mix is changed.
  history.py describes the plans that changes have replaced.
- tracing.py takes the three steps backwards, from a sample to the batches that have it.

Saved states promise the same batches in every release. A change here that alters an order needs a
new `ORDER_VERSION`, and the old order must stay available. tests/formats records the orders.
"""
