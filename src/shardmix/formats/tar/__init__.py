"""WebDataset tar shards: the header walk, samples, and their offsets."""
