"""Lists that many ranks send alike. Packed, they are small, and each is unpacked only once."""

import pickle
from typing import Any

import zstandard


def pack(value: object) -> bytes:
    return zstandard.compress(pickle.dumps(value), 1)


def unpack(packed: bytes) -> Any:
    """For what another rank has sent, and never for what was stored."""
    return pickle.loads(zstandard.decompress(packed))
