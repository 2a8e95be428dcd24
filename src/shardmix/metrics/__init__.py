"""Collects per-batch results into metrics."""
