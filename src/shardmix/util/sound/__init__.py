"""Reads sound files.

Start at `files.py`, which detects a file's format. The reader of each format returns `Recording`s,
which `waveforms.py` defines. `track.py` is the fallback for any format that FFmpeg reads.
"""
