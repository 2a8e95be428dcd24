"""General helpers. Of the rest of shardmix, they import only `errors.py`."""
