"""Writes safetensors in one process, from tensors that are read one at a time."""

from collections import OrderedDict
from collections.abc import Mapping

import torch

from dcp_ext.distributed.collective import RankGroup
from dcp_ext.fs.directory import Directory
from dcp_ext.full_state.export import Export
from dcp_ext.full_state.export_plan import Distributed, Part
from dcp_ext.full_state.safetensors_files import Replacement
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.tree import LazyTensor


class LazyShards:
    """Lets stored tensors stand in for the shards of a job with one rank."""

    def __init__(self, values: Mapping[str, LazyTensor]) -> None:
        self._distinct = list(dict.fromkeys(values.values()))
        held = {
            each: Distributed(
                each.dtype,
                each.shape,
                (Part.of_shard(Box.whole(each.shape), (0, number)),) * bool(each.size),
            )
            for number, each in enumerate(self._distinct)
        }
        self.tensors = {key: held[each] for key, each in values.items()}

    def are_equal(self, first: Distributed, second: Distributed) -> bool:
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        numbers = sources_of(first) | sources_of(second)
        return len(numbers) < 2 or torch.equal(*(self._distinct[n].read() for n in numbers))

    def write(self, directory: Directory, replacement: Replacement) -> None:
        """Writes and commits the files, and holds only the tensors that one of theirs needs."""
        tensors = (each for file in replacement.files.values() for each in file.tensors.values())
        most_sources = max((len(sources_of(each)) for each in tensors), default=1)
        held = OrderedDict[int, torch.Tensor]()

        def read(number: int) -> torch.Tensor:
            if number not in held:
                if len(held) == most_sources:  # `lru_cache` would evict only after the read.
                    held.popitem(last=False)
                held[number] = self._distinct[number].read()
            held.move_to_end(number)
            return held[number]

        Export(RankGroup(None), directory, read, reads_lazily=True).write(replacement)


def sources_of(tensor: Distributed) -> set[int]:
    return {part.holders[0][1] for part in tensor.parts}
