"""What Parquet and Arrow share. Only `format.py` can be imported without pyarrow."""
