"""Directories behind URLs. Only this package makes requests."""
