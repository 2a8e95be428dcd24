# yaml-language-server: $schema=schema.json
# Every class equally often, however rare it is in the shards.
batch_size: 60
draws: even                              # in every batch, too
stop: total                              # an epoch has as many samples as the data
decode: [cls]
subsets:
  web:
    shards: data/web/*.tar
    where: {json.score: {min: 0.2}}      # leave out the worst samples
    split_by: cls
