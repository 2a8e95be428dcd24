"""Bytes from local files, fsspec URLs and commands, behind one interface."""
