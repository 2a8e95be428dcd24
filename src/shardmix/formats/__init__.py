"""File formats of shards: the only code that knows how samples are laid out in a file."""
