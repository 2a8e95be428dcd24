"""Aggregates per-batch results into metrics, overall and by subset, across ranks."""
