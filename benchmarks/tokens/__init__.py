"""The benchmark of token files. command.py runs it."""
