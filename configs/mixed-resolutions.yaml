# yaml-language-server: $schema=schema.json
# Each batch comes from one subset, with its own resolution and batch size.
batching: per_subset
sync_ranks: true                         # all ranks do the same kind of work in a step
batch_size: 32
drop_last: true
fields: {image: "jpg;png"}
subsets:
  web:
    shards: data/web/*.tar
    resize: 128
    weight: 2                            # shares of the batches
  art:
    shards: data/art/*.tar
    split_by: aspect                     # buckets of 256 x 256 pixels' area, in the images' own shapes
    resize: 256
    batch_size: 8
