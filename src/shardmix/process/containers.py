"""Opens audio and video files with FFmpeg, which the package av brings along."""

import io
from typing import Any

# Only formats that hold their own data. A playlist in a shard would have FFmpeg open other files and addresses.
_FORMATS = "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,gif,apng,h264,hevc,ivf,yuv4mpegpipe,aac,ac3,amr,mp3,wav,flac"


def open_container(data: bytes) -> Any:
    import av

    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")
