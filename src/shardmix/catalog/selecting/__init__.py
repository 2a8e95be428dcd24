"""Computes per-sample values, and the selections, joins and lengths that rest on them."""
