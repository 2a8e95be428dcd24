"""Reads sound files. `files` tells their format, and each format's reader gives the `Recording` of `waveforms`."""
