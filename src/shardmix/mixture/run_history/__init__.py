"""The history of a run: which plan delivered which steps of the training loop.

A *span* is some steps in a row that follow from one saved state, across epochs too. Each start,
change, skip and `set_epoch` begins another. A span names the `Mark` at which the run stood before
it, and a saved state holds the run's mark. So the spans form a tree, in which a job that comes back
from an earlier checkpoint starts a new branch. The past of a run is the path from its mark to the
root.

- recorder.py follows a Loader, and writes.
- file.py has the lines of the file, which docs/formats.md describes.
- numbering.py gives the Trainer's steps the numbers of its updates.
- spans.py turns a span into a line, and a line into a plan again.

report/past.py answers questions from these.
"""
