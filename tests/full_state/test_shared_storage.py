"""Exports that several ranks write to one filesystem."""

import os
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from dcp_ext import load_full, save_full
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import MiB, bits, blank, weights

PAGE = 64 * 1024


def whole():
    small = {f"small {n}": weights(3000 + 1001 * n, seed=n) for n in range(12)}
    return small | {
        "rows": weights(1201, 1003),
        "columns": weights(1100, 1001, dtype=torch.bfloat16),
        "replicated": weights(700_001, dtype=torch.float64),
        "bytes": (torch.arange(3 * MiB + 5) % 251).to(torch.uint8),
    }


def export_and_note_pages(rank, path, shard_size):
    cuts, pages, pwritev = {"rows": 0, "columns": 1, "bytes": 0}, set(), os.pwritev
    state, mesh = whole(), cpu_mesh(3)
    for key, dim in cuts.items():
        state[key] = distribute_tensor(state[key], mesh, [Shard(dim)], src_data_rank=None)

    def noting(descriptor, buffers, offset):
        count, name = pwritev(descriptor, buffers, offset), os.readlink(f"/dev/fd/{descriptor}")
        pages.update((name, n) for n in range(offset // PAGE, (offset + count - 1) // PAGE + 1))
        return count

    os.pwritev = noting
    save_full(path, state, max_shard_size=shard_size, memory_limit=16 * MiB)
    return pages


@pytest.mark.parametrize("shard_size", [6 * MiB, 100 * MiB])
def test_no_page_of_a_file_or_of_the_probe_has_two_writers(tmp_path, shard_size):
    by_rank, writers = run_ranks(3, export_and_note_pages, tmp_path, shard_size), defaultdict(list)
    for rank, pages in enumerate(by_rank):
        assert len(pages) > 16
        for page in pages:
            writers[page].append(rank)
    assert {page: ranks for page, ranks in writers.items() if len(ranks) > 1} == {}
    files = map(load_file, tmp_path.glob("*.safetensors"))
    assert bits({key: value for file in files for key, value in file.items()}) == bits(whole())
    load_full(tmp_path, checked := blank(whole()))
    assert bits(checked) == bits(whole())
    assert not list(tmp_path.glob("*.tmp"))


def export_drifted_replicas(rank, path):
    local = torch.full((4 * MiB,), float(rank))
    state = {"w": DTensor.from_local(local, cpu_mesh(2), [Replicate()])}
    save_full(path, state, memory_limit=16 * MiB)


def test_checksums_fit_the_bytes_even_if_replicas_have_drifted(tmp_path):
    run_ranks(2, export_drifted_replicas, tmp_path)
    load_full(tmp_path, checked := {})
    assert bits(checked) == bits(load_file(tmp_path / "model.safetensors"))
