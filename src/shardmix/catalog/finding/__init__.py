"""Finds the shards of a subset: in folders, patterns, manifests, splits and table logs."""
