"""Counts and indexes shards, and keeps the indexes beside the data or in the user's cache."""
