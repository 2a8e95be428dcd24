"""Reads sound files.

Start at `files.py`, which detects a file's format. The reader of each format returns `Recording`s,
which `waveforms.py` defines. `any_format.py` is the fallback for all that FFmpeg reads. It decodes
a whole track with `track.py`, and a part of one with `seeking.py`.
"""
