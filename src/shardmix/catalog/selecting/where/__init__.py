"""Evaluates the conditions of `where` and the subsets of `split_by` on per-sample values."""
