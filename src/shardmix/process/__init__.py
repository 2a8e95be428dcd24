"""Turns fetched bytes into batches: decoding, substitution, transforms, packing and collation.

Start at `pipeline.py`, which runs these steps. Decoding has these parts, from the top down:

- `decoding.py` decodes a batch, and `sample_decoder.py` one sample.
- `inference/` infers the kind of a field that the setting `decode` leaves open.
- `decoders.py` picks the decoder of a field, by the kind that `kinds.py` looks up.
- `media/` has the decoders of images, maps, arrays, audio and video.
- `geometry/` chooses and applies the orientation, crop, size and flip of pictures.
"""
