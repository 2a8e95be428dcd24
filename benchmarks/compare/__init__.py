"""shardmix beside other loaders. Run ``python -m benchmarks.compare --help``."""
