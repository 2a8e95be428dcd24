"""Which sample goes where, as integer arithmetic. No I/O and no torch.

Saved states promise the same batches in every release, so any change here that alters an order needs a new state
version that keeps the old order alive. tests/formats holds the orders that must not change.
"""
