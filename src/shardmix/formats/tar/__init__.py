"""WebDataset tar shards: the walk over their headers, their samples, and their indexes."""
