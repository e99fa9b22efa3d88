"""One short training script for each way that people checkpoint. See README.md."""
