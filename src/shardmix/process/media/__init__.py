"""The decoders of the kinds.

| Kind | Decoder | Its helpers |
|---|---|---|
| `rgb` | `rgb.py` | `jpeg.py`, `image_files.py`, `arrays.py` |
| `mask`, `depth`, `flow`, `normals` | `maps.py` | `image_files.py`, `arrays.py` |
| `array` | `arrays.py` | `image_files.py` |
| `audio` | `audio.py` | `shardmix.util.sound` |
| `video` | `video.py` | `video_frames.py`, `hdr.py` |

A `decode_` function returns the field's value. An `open_` function reads only the header, and
returns a `Picture` that is decoded once the sample's geometry is known.
"""
