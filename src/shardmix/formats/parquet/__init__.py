"""Parquet files, through pyarrow. Only `format.py` can be imported without it."""
