"""`dcp-ext doctor`: whether checkpoints work on this cluster, and what to do if not."""
