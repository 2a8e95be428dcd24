# yaml-language-server: $schema=schema.json
# Two local datasets in every batch. Paths start at this file's folder.
batch_size: 64
stop: up_down                            # the small set repeats, and the large one may be cut short
fields: {image: "jpg;png", caption: txt}
decode: true
resize: 224
subsets:
  web:
    shards: data/web/web-{000..003}.tar
    weight: 3                            # plain numbers split what the percentages leave
  art:
    shards: data/art/*.tar
    weight: 25%
