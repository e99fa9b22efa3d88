"""Reads audit logs, and sums them up. Nothing here imports torch."""
