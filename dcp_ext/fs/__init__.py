"""Directories, on a mounted filesystem or behind a URL. Nothing here imports torch."""
