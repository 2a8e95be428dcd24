"""Finds a subset's shards in folders, globs, manifests and table logs. Start at `finder.py`."""
