"""The other ranks of a job whose coordinator runs in this process: what they send it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dcp_ext.format import names
from dcp_ext.planning.like_reads import LikeReads
from dcp_ext.planning.packing import pack, unpack
from dcp_ext.planning.plans import LocalityPlan, SamePlan
from dcp_ext.planning.results import Results
from dcp_ext.state import rng

_SHARD_SHAPES = [(4, 4), (1, 4), (1, 4), (4, 4), (14, 4), (14, 4), (4, 14), (1,), (1,)]  # a layer's


@dataclasses.dataclass(frozen=True)
class Model:
    """FSDP's shards of `tensors` tensors, which fit `saving_ranks` evenly."""

    tensors: int
    saving_ranks: int

    def state(self, rank: int, ranks: int) -> dict[str, Any]:
        mesh = DeviceMesh("cpu", torch.arange(ranks), _rank=rank, _init_backend=False)
        mesh._coordinate_on_dim = (rank,)
        layer = []
        for rows, *others in _SHARD_SHAPES:
            whole = torch.empty(rows * self.saving_ranks, *others, device="meta")
            local = torch.zeros(len(self.rows_of(rank, ranks, rows)), *others)
            spec = {"shape": whole.shape, "stride": whole.stride()}
            layer.append((local, DTensor.from_local(local, mesh, [Shard(0)], **spec)._spec))  # type: ignore[arg-type]
        return {
            "model": {
                f"layers.{n // 9}.weight{n % 9}": DTensor(local.clone(), spec, requires_grad=False)
                for n in range(self.tensors)
                for local, spec in [layer[n % 9]]
            }
        }

    def rows_of(self, rank: int, ranks: int, saved_rows: int) -> range:
        step = -(-saved_rows * self.saving_ranks // ranks)
        return range(saved_rows * self.saving_ranks)[rank * step :][:step]


class RunningRanks:
    """Each runs the writer, the reader and the planners. That takes 0.2 s for 1,000 tensors."""

    def __init__(self, classes: Sequence[Any], model: Model, ranks: int, name: str) -> None:
        self._writer, planner, self._reader, self._load_planner = classes
        self._model, self._ranks = model, ranks
        # Plans are cached by class, so each rank has its own.
        self._planners = [type(f"{name}.{n}", (planner,), {}) for n in range(ranks)]
        self._saving: list[tuple[Any, Any]] = []
        self.path = Path()

    def answer(self, own: object, received: list[Any]) -> list[Any]:
        ranks = range(1, self._ranks)
        if isinstance(own, dcp.LoadPlan):
            return list(map(self._load_plan, ranks))
        if isinstance(own, dcp.SavePlan):
            self._saving.clear()
            return list(map(self._save_plan, ranks))
        return [
            writer.write_data(planner.finish_plan(plan), planner).value()
            for (writer, planner), plan in zip(self._saving, received, strict=True)
        ]

    def _save_plan(self, rank: int) -> Any:
        writer, planner = self._writer(self.path), self._planners[rank](enable_plan_caching=True)
        planner.set_up_planner(self._model.state(rank, self._ranks), writer.storage_meta(), False)
        writer.set_up_storage_writer(False, rank=rank, use_collectives=True)
        self._saving.append((writer, planner))
        return writer.prepare_local_plan(planner.create_local_plan())

    def _load_plan(self, rank: int) -> Any:
        reader, planner = self._reader(self.path), self._load_planner()
        metadata = reader.read_metadata()
        planner.set_up_planner(self._model.state(rank, self._ranks), metadata, False)
        reader.set_up_storage_reader(metadata, False, rank=rank)
        return reader.prepare_local_plan(planner.create_local_plan())


class ImitatedRanks:
    """Each sends what rank 0 does, with its own rows, files and RNG key. Only for dcp_ext."""

    def __init__(self, model: Model | None, ranks: int) -> None:
        self._model, self._ranks = model, ranks  # Without a model, all ranks load every tensor.
        self._written: list[Any] = []
        self.path = Path()

    def answer(self, own: Any, received: list[Any]) -> list[Any]:
        ranks = range(1, self._ranks)
        if isinstance(own, dcp.LoadPlan):
            keys = unpack(own.storage_data.like_reads.keys)
            return [self._load_plan(own, keys, rank) for rank in ranks]
        # A Checkpointer sends more beside its plan.
        if type(own) is tuple and isinstance(own[0], dcp.SavePlan | dcp.LoadPlan):
            return [(plan, *own[1:]) for plan in self.answer(own[0], received)]
        if isinstance(own, LocalityPlan):
            return [self._save_plan(own, rank) for rank in ranks]
        if isinstance(own, SamePlan):
            return [dataclasses.replace(own, rank=rank) for rank in ranks]
        if isinstance(own, Results):
            self._written = self._written or list(own)
            assignments = [getattr(each, "storage_data", each) for each in received]
            return [self._results(own, rank, assignments[rank - 1].known) for rank in ranks]
        return [False if own is True else own] * len(ranks)  # Only rank 0 wins an election.

    def _save_plan(self, own: Any, rank: int) -> LocalityPlan:
        forms = [
            dataclasses.replace(form, chunk=ChunkStorageMetadata(_start(rank, sizes), sizes))
            for form in own.sole_shards.forms
            for sizes in [form.chunk.sizes]
        ]
        items = [dataclasses.replace(i, index=MetadataIndex(rng.key_of(rank))) for i in own.items]
        fingerprints = _with_rng_of(rank, own.state_info.fingerprints)
        return dataclasses.replace(  # type: ignore[no-any-return]
            own,
            items=items,
            planner_data={item.index.fqn: (item.index.fqn,) for item in items},
            sole_shards=own.sole_shards._replace(forms=forms),
            state_info=dataclasses.replace(own.state_info, fingerprints=fingerprints, rank=rank),
        )

    def _results(self, own: Results, rank: int, known: Sequence[int]) -> Results:
        [file] = own.files
        (self.path / (name := names.data_file(rank, 0))).touch()  # A commit looks for it.
        shapes = [_start(rank, torch.Size(each)) for each in _SHARD_SHAPES]
        rows = [
            (key, shapes[int(key[-1])], 0, at.offset, at.length)
            if key != rng.key_of(0)
            else (rng.key_of(rank), None, 0, at.offset, at.length)
            for key, at in ((each.index.fqn, each.storage_data) for each in self._written)
        ]
        return Results.of([msgspec.structs.replace(file, name=name)], rows).without(known)

    def _load_plan(self, own: Any, keys: dict[str, int], rank: int) -> Any:
        view, model = own.storage_data, self._model
        if not model:
            forms = [form._replace(is_local=False) for form in view.like_reads.forms]
            like_reads = view.like_reads._replace(forms=forms)
        else:
            like_reads = self._like_reads(model, keys, view.like_reads.forms, rank)
        files = view.files if view.listed else frozenset([names.data_file(rank, 0)])
        view = dataclasses.replace(view, like_reads=like_reads, files=files)
        index = MetadataIndex(rng.key_of(rank))
        items = [
            dataclasses.replace(each, dest_index=index, storage_index=index) for each in own.items
        ]
        return dataclasses.replace(own, items=items, storage_data=view)

    def _like_reads(self, model: Model, keys: dict[str, int], own: Any, rank: int) -> LikeReads:
        numbers: dict[Any, int] = {}
        layer = []
        for rows, *others in _SHARD_SHAPES:
            wanted, reads, zeros = model.rows_of(rank, self._ranks, rows), [], [0] * len(others)
            for saver in range(wanted.start // rows, -(-wanted.stop // rows)) if wanted else ():
                start, stop = max(wanted.start, saver * rows), min(wanted.stop, (saver + 1) * rows)
                box = torch.Size([start % rows, *zeros]), torch.Size([stop - start, *others])
                reads.append((torch.Size([saver * rows, *zeros]), saver, *box))
            form = own[0]._make((wanted == range(rank * rows, (rank + 1) * rows), tuple(reads)))
            layer.append(numbers.setdefault(form, len(numbers)) if reads else None)
        found = {key: layer[int(key[-1])] for key in keys}
        return LikeReads(pack({k: n for k, n in found.items() if n is not None}), list(numbers))


def _start(rank: int, sizes: torch.Size) -> torch.Size:
    return torch.Size([rank * sizes[0], *[0] * (len(sizes) - 1)])


def _with_rng_of(rank: int, by_key: dict[str, int]) -> dict[str, int]:
    return {rng.key_of(rank): value for value in by_key.values()}
