"""Arrow IPC streams and files: `messages.py` finds their record batches, and `shard.py` reads."""
