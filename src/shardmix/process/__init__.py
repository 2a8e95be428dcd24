"""From fetched bytes to batches, in steps: decoding, substitution, transforms and collation."""
