"""Unpickles metadata, allowing only DCP's own classes."""

import io
import pathlib
import pickle
from typing import Any

from dcp_ext.errors import UntrustedPickleError
from dcp_ext.format.envelope import DTYPES
from dcp_ext.format.pickles import check_pickle
from dcp_ext.torch_compat import user_safe_globals

_ALLOWED = {
    "collections": {"OrderedDict"},
    "torch": {"Size", "device", *DTYPES},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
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


def unpickle_metadata(data: bytes) -> Any:
    check_pickle(data)
    return _MetadataUnpickler(io.BytesIO(data)).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()):
            return super().find_class(module, name)
        if module in ("pathlib", "pathlib._local") and name in _PATHS:
            return _PATHS[name]
        dotted = f"{module}.{name}"
        if allowed := user_safe_globals().get(dotted):
            return allowed
        raise UntrustedPickleError(
            f"it names {dotted!r}, which is not part of DCP's metadata. If a planner of yours put "
            "that there, allow it with torch.serialization.add_safe_globals"
        )
