"""One module for each contender, imported only in that contender's process.

- ``batches(job)`` is a generator that builds the loader and yields batches without end.
- ``prepare(job)``, if the contender needs it, writes a converted copy or an index into ``job.home``. It is not timed.
- ``real_batches(job, scratch)`` and ``prepare_real(job)`` do the same for the rows of real size. The scratch folder is
  empty at the start, and removed afterwards.
- ``document_batches(job, scratch)`` does so for Parquet and JSON Lines, which are read as they are.
- ``build_index(folder, workers)``, for the index row, indexes a folder's shards and returns the number of samples.
"""
