"""From fetched bytes to batches: the error policy, decoding, transforms and collation."""
