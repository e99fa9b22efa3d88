"""Looks into stored checkpoints, and rewrites them, in one process and without ranks."""
