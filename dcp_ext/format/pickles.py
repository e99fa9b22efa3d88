"""Pickles metadata alike under every torch and Python, and unpickles it safely.

Unpickling allows only DCP's own classes. That keeps a pickle from running code, but not from doing
harm: five bytes make the unpickler allocate 64 GiB for its memo, deep tuples overflow the stack
when hashed, shared ones take forever, and BUILD sets attributes on a class. So the opcodes are
first run on sizes alone.
"""

import copyreg
import io
import pathlib
import pickle
import sys
from typing import Any

from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties

from dcp_ext.compat.internals import user_safe_globals
from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    UntrustedPickleError,
)
from dcp_ext.tensors.views import DTYPES

PROTOCOL = 4

_ALLOWED = {
    "collections": {"OrderedDict"},
    "torch": {"Size", "device", *DTYPES},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo", "_StoragePrefix"},
    # Megatron-Core keeps the ranks' plans there.
    "torch.distributed.checkpoint.planner": {
        "BytesIOWriteData",
        "SavePlan",
        "TensorWriteData",
        "WriteItem",
        "WriteItemType",
    },
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed._shard.sharded_tensor.metadata": {"MEM_FORMAT_ENCODING", "TensorProperties"},
}
_PATHS = {
    "PosixPath": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
}

# The fields of `TensorProperties` that every torch has. 2.16 adds the strides, which no load uses.
_COMMON_FIELDS = 5

MAX_NESTING = 200

# Shared objects may make a pickle stand for this many objects per byte, beyond a free allowance.
_MOST_EXPANSION, _FREE_OBJECTS = 16, 1 << 18
_SPARE_MEMO = 1024

_ATOM, _SIZED_ATOM, _LINES, _NEW, _JOIN, _FILL, _PUT, _GET, _MARK, _POP, _SKIP, _FRAME, _STOP = (
    range(13)
)
_TO_MARK = -1

# Opcode: what it does, and the size of its argument or the number of objects that it takes.
_OPCODES = {
    "NONE NEWTRUE NEWFALSE EMPTY_TUPLE": (_ATOM, 0),
    "BININT1": (_ATOM, 1),
    "BININT2": (_ATOM, 2),
    "BININT": (_ATOM, 4),
    "BINFLOAT": (_ATOM, 8),
    "LONG1 SHORT_BINUNICODE SHORT_BINBYTES": (_SIZED_ATOM, 1),
    "BINUNICODE BINBYTES": (_SIZED_ATOM, 4),
    "BINUNICODE8 BINBYTES8 BYTEARRAY8": (_SIZED_ATOM, 8),
    "GLOBAL": (_LINES, 2),
    "EMPTY_DICT EMPTY_LIST EMPTY_SET": (_NEW, 0),
    "TUPLE1 BINPERSID": (_JOIN, 1),
    "TUPLE2 REDUCE NEWOBJ STACK_GLOBAL": (_JOIN, 2),
    "TUPLE3 NEWOBJ_EX": (_JOIN, 3),
    "TUPLE FROZENSET": (_JOIN, _TO_MARK),
    "APPEND BUILD": (_FILL, 1),
    "SETITEM": (_FILL, 2),
    "APPENDS SETITEMS ADDITEMS": (_FILL, _TO_MARK),
    "MEMOIZE": (_PUT, 0),
    "BINPUT": (_PUT, 1),
    "LONG_BINPUT": (_PUT, 4),
    "BINGET": (_GET, 1),
    "LONG_BINGET": (_GET, 4),
    "MARK": (_MARK, 0),
    "POP": (_POP, 0),
    "PROTO": (_SKIP, 1),
    "FRAME": (_FRAME, 8),
    "STOP": (_STOP, 0),
}
_ACTIONS = {
    getattr(pickle, name)[0]: action for names, action in _OPCODES.items() for name in names.split()
}
_STACK_GLOBAL = pickle.STACK_GLOBAL[0]

# An object is [objects in it, depth, whether it may still be filled]; lists, for speed.
_LEAF: list[Any] = [1, 0, False]


def pickle_metadata(value: object, protocol: int = PROTOCOL) -> bytes:
    """Pickles `value` so that stock reads it under any torch and Python."""
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol)
    pickler.dispatch_table = copyreg.dispatch_table | {
        TensorProperties: _reduce_properties,
        StorageMeta: _reduce_storage_meta,
    }
    pickler.dump(value)
    return stream.getvalue()


def common_fields(properties: TensorProperties) -> tuple[Any, ...]:
    return tuple(properties.__getstate__()[:_COMMON_FIELDS])


def _reduce_properties(properties: TensorProperties) -> tuple[Any, ...]:
    return (*properties.__reduce_ex__(PROTOCOL)[:2], common_fields(properties))


def _reduce_storage_meta(meta: StorageMeta) -> tuple[Any, ...]:
    """Makes the path a string, since Python 3.13 pickles one by a module that 3.12 lacks."""
    fields = dict(vars(meta))
    if isinstance(meta.checkpoint_id, pathlib.PurePath):
        fields["checkpoint_id"] = str(meta.checkpoint_id)
    return (*meta.__reduce_ex__(PROTOCOL)[:2], fields)


def unpickle_metadata(data: bytes, *, is_verified: bool = False) -> Any:
    """Unpickles safely. If a checksum has verified `data`, a failure is not taken for damage."""
    check_pickle(data)
    try:
        return _MetadataUnpickler(io.BytesIO(data)).load()
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        if is_verified:
            raise _newer_torch_error(f"what this one cannot build ({error!r:.200})") from None
        raise


def _newer_torch_error(what: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(f"another torch has put into it {what}. Upgrade torch or dcp_ext")


class _AnyTensorProperties:
    """Becomes this torch's `TensorProperties`, however many fields the saver's had."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__class__ = TensorProperties  # type: ignore[assignment]
        self.__setstate__(state[:_COMMON_FIELDS])


class _MetadataUnpickler(pickle.Unpickler):
    """Finds only DCP's own classes, and those that the user has allowed in torch."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (TensorProperties.__module__, TensorProperties.__name__):
            return _AnyTensorProperties
        if name in _ALLOWED.get(module, ()):
            return super().find_class(module, name)
        if module in ("pathlib", "pathlib._local") and name in _PATHS:
            return _PATHS[name]
        dotted = f"{module}.{name}"
        if allowed := user_safe_globals().get(dotted):
            return allowed
        if (
            module.startswith("torch")
            and module in _ALLOWED
            and not hasattr(sys.modules.get(module), name)
        ):
            raise _newer_torch_error(repr(dotted))
        raise UntrustedPickleError(
            f"it names {dotted!r}, which is not part of DCP's metadata. If a planner of yours put "
            "that there, allow it with torch.serialization.add_safe_globals"
        )


def check_pickle(data: bytes) -> None:
    """Refuses deep nesting, cycles, vast expansion, and any change to a class or shared object."""
    try:
        _simulate(data)
    except (IndexError, KeyError):
        raise CorruptCheckpointError("it is no pickle, or one that is cut short") from None


def _simulate(data: bytes) -> None:
    """Runs the opcodes on a stack that holds each object's size and depth, and not the object."""
    stack: list[list[Any]] = []
    outer_stacks: list[list[list[Any]]] = []
    memo: dict[int, list[Any]] = {}
    allowance = _FREE_OBJECTS + _MOST_EXPANSION * len(data)
    position = frame_end = 0
    while True:
        start = position
        action, size = _ACTIONS[data[position]]
        position += 1
        if action == _PUT:
            slot = int.from_bytes(data[position : position + size], "little") if size else len(memo)
            if slot > position + _SPARE_MEMO:
                raise CorruptCheckpointError("it is a pickle with an oversized memo")
            memo[slot] = stack[-1]
            position += size
        elif action == _GET:
            shared = memo[int.from_bytes(data[position : position + size], "little")]
            shared[2] = False
            stack.append(shared)
            position += size
            if (allowance := allowance - shared[0]) < 0:
                raise CorruptCheckpointError("it is a pickle that expands beyond the limit")
        elif action == _ATOM:
            stack.append(_LEAF)
            position += size
        elif action in (_JOIN, _FILL):
            if size == _TO_MARK:
                parts, stack = stack, outer_stacks.pop()
            else:
                parts = [stack.pop() for _ in range(size)]
            if action == _JOIN:
                stack.append([1, 0, data[start] != _STACK_GLOBAL])
            elif not stack[-1][2]:
                raise CorruptCheckpointError("it is a pickle that changes a class or has a cycle")
            whole = stack[-1]
            for count, depth, _ in parts:
                whole[0] += count
                if depth >= whole[1]:
                    whole[1] = depth + 1
            if whole[1] > MAX_NESTING:
                raise CorruptCheckpointError(f"it nests deeper than the limit of {MAX_NESTING}")
        elif action == _NEW:
            stack.append([1, 0, True])
        elif action == _MARK:
            outer_stacks.append(stack)
            stack = []
        elif action == _SIZED_ATOM:
            stack.append(_LEAF)
            position += size + int.from_bytes(data[position : position + size], "little")
        elif action == _LINES:
            stack.append(_LEAF)
            for _ in range(size):
                position = data.find(b"\n", position) + 1 or len(data)
        elif action == _POP:
            stack.pop()
        elif action == _STOP:
            return
        else:
            position += size
        # The unpickler drops the rest of a frame that an opcode overruns, and would part ways here.
        if start < frame_end and (position > frame_end or action == _FRAME):
            raise CorruptCheckpointError("it is a pickle with a broken frame")
        if action == _FRAME:
            frame_end = position + int.from_bytes(data[start + 1 : position], "little")
            if frame_end > len(data):
                raise IndexError
