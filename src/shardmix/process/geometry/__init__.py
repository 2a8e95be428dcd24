"""The orientation, crop, size and flip of pictures.

`picture.py` defines a `Geometry`, `chooser.py` chooses one for each picture of a sample, and
`resampling.py` applies it to pixels, mostly by the kernel in `fast_resize.py`.
"""
