"""Samplers for data that has ``__getitem__``, on the same plan as the streams."""
