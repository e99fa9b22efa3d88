"""The order in which an export's ranges are written."""

import itertools

import torch

from dcp_ext.full_state.export_plan import Distributed, Part, plan_export
from dcp_ext.tensors.boxes import Box
from tests.support import MiB


def files_in_order(**options):
    def tensor(mib):
        return Distributed(
            torch.uint8, (mib * MiB,), (Part.of_shard(Box.whole([mib * MiB]), (0, 0)),)
        )

    files = {"a": {"x": tensor(4)}, "b": {"y": tensor(1), "z": tensor(1)}, "c": {"w": tensor(2)}}
    [rounds] = plan_export(files, dict.fromkeys(files, 8), [0], 1, MiB, **options)
    spans = list(itertools.chain(*rounds))
    for name, tensors in files.items():
        size = sum(each.size for each in tensors.values())
        assert [span.offset for span in spans if span.file == name] == list(range(0, size, MiB))
    return "".join(span.file for span in spans)


def test_files_take_turns_so_that_they_end_together():
    assert files_in_order(one_writer_each=False, files_at_once=2) == "abaabacc"


def test_streamed_files_are_written_one_after_the_other():
    assert files_in_order(one_writer_each=True, files_at_once=2) == "aaaabbcc"
