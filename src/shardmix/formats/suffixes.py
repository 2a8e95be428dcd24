"""How the names of each format's shards end. It imports nothing, so that `util/urls.py` can ask it too."""

TAR = (".tar", ".tar.gz", ".tar.zst", ".tar.zstd", ".tar.xz", ".tar.bz2", ".tgz", ".tzst", ".txz", ".tbz", ".tbz2")
ALL = TAR
