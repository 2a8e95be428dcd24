"""Helpers that know nothing of shards or mixes."""
