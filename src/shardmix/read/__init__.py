"""Gets the bytes of planned samples, ahead of need and within `buffer_bytes`."""
