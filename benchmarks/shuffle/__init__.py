"""How well the stream is mixed when the data is stored in sorted order."""
