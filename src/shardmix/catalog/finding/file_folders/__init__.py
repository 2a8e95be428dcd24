"""Turns a folder of loose files into shards of rows that name them, for ``format: folder``.

1. `walking` lists the folder as a `Tree`. `listing_file` keeps that in the shared index.
2. `choosing` says which of its files are samples, and gives them their labels.
3. `row_files` writes those as JSON Lines into the user's cache, once on each machine.

From there on a folder is read like any rows with the setting `files`.
"""
