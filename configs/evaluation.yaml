# yaml-language-server: $schema=schema.json
# Every sample exactly once, on any number of ranks. Leave the rows in __pad__ out of metrics.
batch_size: 128
stop: once
shuffle: false
fields: {image: "jpg;png", label: cls}
decode: true
resize: 224
exact_resize: true                       # the very pixels that Pillow gives
subsets:
  web: data/web/*.tar
  art: data/art/*.tar
