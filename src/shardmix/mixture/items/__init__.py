"""What the plan counts and shuffles: samples, packed rows, or the batches of buckets.

base.py has the contract, `Items`. samples.py, packed_rows.py, cut_rows.py and bucket_batches.py
each implement it, and building.py chooses among them by the settings. No other code asks which one
it has, so another way of batching is one more `Items` and its line in building.py. expanding.py
turns the items of planned batches into samples.

Under `after`, unused.py gives a subset the items of its first pass, by used_samples.py.

stretch_rows.py cuts rows from token files by their sizes. Its `after` goes by used_tokens.py.
"""
