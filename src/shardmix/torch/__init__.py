"""What PyTorch sees: the Mixer, the Loader and the map-style samplers."""
