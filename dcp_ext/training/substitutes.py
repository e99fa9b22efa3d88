"""Our writer, reader and planners in the place of stock's, with the settings that those had."""

import inspect
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import (
    FileSystem,
    FileSystemReader,
    FileSystemWriter,
    SerializationFormat,
)

from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.storage.reader import CheckpointReader
from dcp_ext.storage.writer import CheckpointWriter
from dcp_ext.training.options import Options

OURS: dict[type, Any] = {
    FileSystemWriter: CheckpointWriter,
    FileSystemReader: CheckpointReader,
    DefaultSavePlanner: LocalitySavePlanner,
    DefaultLoadPlanner: LocalityLoadPlanner,
}


def construct(stock: type, arguments: dict[str, Any], options: Options) -> Any:
    """Ours for what `stock(**arguments)` would be. The caller's arguments win over `options`."""
    if arguments.get("serialization_format") == SerializationFormat.SAFETENSORS:
        return stock(**arguments)  # We do not write that.
    return options.make(OURS[stock], **arguments)


def substitute(given: Any, options: Options) -> Any:
    """A subclass has behaviour of its own, and so has storage with another `fs`. They stay."""
    stock = type(given)
    if stock not in OURS or type(getattr(given, "fs", FileSystem())) is not FileSystem:
        return given
    state = {**vars(given), **vars(getattr(given, "transforms", given))}
    arguments = {}
    for name, parameter in inspect.signature(stock).parameters.items():
        # Stock keeps each argument under its name, give or take an underscore.
        spellings = (name, f"_{name}", name.removeprefix("_"))
        value = next((state[each] for each in spellings if each in state), parameter.default)
        if value != parameter.default and value != ():
            arguments[name] = value
    return construct(stock, arguments, options)
