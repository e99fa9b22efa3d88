"""Tensors and the trees that hold them. Nothing here knows of files or ranks."""
