"""Files of token ids, as pretraining tools write them. They are read in place, by ranges.

`megatron` and `flat` know the layouts, and each opens a `TokenFile`. Its `Documents` say where the
samples lie among its tokens. `shard` has the one cursor over any such file, and `format` makes them
a `ShardFormat`. `names` tells which files lie beside a shard and belong to it. `stretches` is a
second format over the same files, for rows that are cut by size.
"""
