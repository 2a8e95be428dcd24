"""Benchmarks. Each module runs with ``python -m``, and docs/performance.md holds the current figures."""
