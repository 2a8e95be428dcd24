# yaml-language-server: $schema=schema.json
# A pretraining run of 300 billion tokens, from token files and text, with an anneal at its end.
# `shardmix plan configs/pretraining.yaml --world-size 256` shows each subset's tokens and passes for the whole run.
batch_size: 4                            # rows on each rank
pack: {length: 4096, tokenizer: "${TOKENIZER}"}
stop: {tokens: 300B}                     # stays right on other ranks, and with another batch size
schedule:
  - {tokens: 270B, ramp: 10B, weights: {math: 30%, books: 15%}}
subsets:
  web:                                   # takes what the percentages leave
    shards: data/web/*.idx               # Megatron's files, read in place
    pack: {fit: cut}                     # needs only the files' sizes to start
  code:
    shards: data/code/*.npy              # OLMo's files, which do not store their type
    format: tokens
    dtype: uint32
    pack: {fit: cut}
    weight: 15%
  books:
    shards: data/books/*.parquet         # text, which is tokenized as it is read
    weight: 5%
    max_passes: 4
  math:
    shards: data/math/*.jsonl.zst
    weight: 2%
    max_passes: 4
