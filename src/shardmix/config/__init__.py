"""Typed settings, config files, and messages for mistakes in them."""
