"""Bytes to tensors and back. Nothing here knows of process groups or touches a file."""
