"""Writes a `Metadata` that holds a table as stock's pickle, making no object per item."""

import copy
import functools
import itertools
import pickle
import struct
from collections.abc import Iterable

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from dcp_ext.format.location_table import LocationTable
from dcp_ext.torch_compat import StorageInfo

PROTOCOL = 4

_FIRST_SLOT = 256  # the small pickles of shared values use the memo below it
_INTEGERS = struct.Struct("<2sq2sq")
_INT64 = pickle.LONG1 + b"\x08"


class _Shared:
    """Puts each value into the unpickler's memo once, and gives the opcode that fetches it."""

    def __init__(self) -> None:
        self.definitions: list[bytes] = []
        self._slots = itertools.count(_FIRST_SLOT)
        self.fetch = functools.cache(self._define)

    def _define(self, value: object) -> bytes:
        slot = struct.pack("<I", next(self._slots))
        # Protocol 3, because its opcodes name their memo slots.
        self.definitions += pickle.dumps(value, 3)[2:-1], pickle.LONG_BINPUT, slot, pickle.POP
        return pickle.LONG_BINGET + slot


def _list(members: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(members) + pickle.APPENDS


def pickle_with_table(metadata: Metadata, table: LocationTable) -> bytes:
    """The pickle of the rest, continued by a second BUILD that sets `storage_data`."""
    rest = copy.copy(metadata)
    rest.storage_data = None
    shared = _Shared()
    fetch = shared.fetch
    index_class, location_class = fetch(MetadataIndex), fetch(StorageInfo)
    starts = [location_class + pickle.MARK + fetch(name) for name, _ in table.files]
    ends = [
        (_list(map(fetch, transforms)) if transforms else b"") + pickle.TUPLE + pickle.REDUCE
        for _, transforms in table.files
    ]
    call = pickle.TUPLE2 + pickle.REDUCE
    items = b"".join(
        index_class
        + fetch(key)
        + fetch(chunk)
        + call
        + starts[file]
        + _INTEGERS.pack(_INT64, offset, _INT64, length)
        + ends[file]
        for (key, chunk), (file, offset, length) in zip(
            table.numbers, table.rows.tolist(), strict=True
        )
    )
    state = fetch("storage_data") + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    frame = b"".join([*shared.definitions, state, pickle.SETITEM, pickle.BUILD, pickle.STOP])
    # One opcode takes the place of STOP, so that the frame around it keeps its length.
    head = pickle.dumps(rest, PROTOCOL)[:-1] + pickle.EMPTY_DICT
    return head + pickle.FRAME + struct.pack("<Q", len(frame)) + frame
