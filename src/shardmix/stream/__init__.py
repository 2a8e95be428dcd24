"""Runs a plan against shards: locating, fetching ahead, the error policy, decoding and collation."""
