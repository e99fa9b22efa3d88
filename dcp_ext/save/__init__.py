"""One rank's save, and `CheckpointWriter`, which lets DCP drive it."""
