"""Finds shards and what is known about them: counts, indexes, other tools' files, per-sample values, selections."""
