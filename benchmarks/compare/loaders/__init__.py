"""One module for each contender, imported only in that contender's process.

- ``batches(job)`` is a generator that builds the loader and yields batches without end.
- ``prepare(job)``, if the contender needs it, writes a converted copy or an index into ``job.home``. It is not timed.
- ``indexer(job, folder)``, for the index row, returns the work to time, which returns the number of samples.
"""
