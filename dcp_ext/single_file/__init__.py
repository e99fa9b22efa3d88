"""A whole state as one ordinary file, safetensors or `torch.save`'s. Knows nothing of ranks."""
