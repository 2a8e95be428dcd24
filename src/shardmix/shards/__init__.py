"""Tar shards and what is known about them: headers, indexes, sidecars and storage. No torch and no mixing."""
