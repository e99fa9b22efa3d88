"""Directories behind URLs. Only this package makes requests."""

from dcp_ext.storage.remote.directory import RemoteDirectory

__all__ = ["RemoteDirectory"]
