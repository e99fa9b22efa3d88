"""Writes `.metadata` that a test has changed."""

from dcp_ext.format.metadata import encode_in_parts


def encode_metadata(metadata):
    return b"".join(part.data for part in encode_in_parts(metadata))
