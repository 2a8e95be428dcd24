"""Turns documents into token ids, the same way for counting them and for filling rows."""
