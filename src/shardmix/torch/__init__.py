"""What PyTorch sees: the Mixer, the Loader, its workers, and the hand-over of their batches."""
