"""One rank's load, and `CheckpointReader`, which lets DCP drive it."""
