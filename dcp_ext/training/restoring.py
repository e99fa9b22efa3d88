"""The restoring of a run: which step, from which folders, and what if it is damaged."""

from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, warn
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.renaming import renamed
from dcp_ext.storage.directory import MissingFileError
from dcp_ext.storage.reader import CheckpointReader
from dcp_ext.torch_compat import load_plain_state
from dcp_ext.training import rng, run_files, state_tree
from dcp_ext.training.job import Job
from dcp_ext.training.model_state import refuse_meta
from dcp_ext.training.optimizer_state import Outline
from dcp_ext.training.run import Run
from dcp_ext.training.run_files import RECORD, Record
from dcp_ext.training.train_state import TrainState, load_target
from dcp_ext.training.unwrap import unwrapped


@dataclass(frozen=True)
class Restoring:
    job: Job
    state: MutableMapping[str, Any]
    with_rng: bool

    def run(self, wanted: int | None) -> int | None:
        job, history = self.job, self.job.history
        run = job.survey_to_read()
        steps = history.candidates(run) if wanted is None else [wanted]
        damage: list[CorruptCheckpointError] = []
        for step in steps:
            if wanted is None:
                history.check_recognised(run, since=step)
            try:
                self._restore(step, run, with_rng=self.with_rng)
            except CorruptCheckpointError as error:
                damage.append(error)
                continue
            history.go_back_to(step, run)
            for skipped, cause in zip(steps, damage, strict=False):
                warn(f"Step {skipped} is damaged, so step {step} was restored. {cause}")
            return step
        if not steps:
            return None
        # Replicas may stand in for all of a lost disk but its ranks' RNG state.
        if self.with_rng and job.options.given.get("replicas", "once") != "once":
            with suppress(CorruptCheckpointError):
                self._restore(steps[0], run, with_rng=False)
                history.go_back_to(steps[0], run)
                warn(f"Step {steps[0]} was restored without its RNG state. {damage[0]}")
                return steps[0]
        if wanted is not None:
            raise damage[0]
        raise CorruptCheckpointError(
            f"Every step of {job.place.url!r} is damaged. Step {steps[0]}: {damage[0]}"
        ) from damage[0]

    def _restore(self, step: int, run: Run, *, with_rng: bool) -> None:
        job, team = self.job, self.job.team
        record = run.committed(step)
        if not record:
            raise job.history.absence(step, run)
        reader = team.run(lambda: self._reader(record, run))
        outlines = self._optimizer_outlines(reader)

        def target_of(path: state_tree.Path, each: Any) -> Any:
            target = load_target(each, outlines[path]) if path in outlines else each.state_dict()
            if isinstance(each, TrainState | nn.Module):
                refuse_meta(target.get("model", {}) if isinstance(each, TrainState) else target)
            return target

        target = team.run(lambda: state_tree.expanded(self.state, target_of))
        rng_key = rng.key_of(team.rank) if with_rng and team.rank < record.world_size else None
        if rng_key:
            target[rng_key] = None
        planner, group = self._planner(), team.group
        with state_tree.containers_kept_on_failure(target), unwrapped():
            load_plain_state(target, reader, group, no_dist=group is None, planner=planner)
        team.run(lambda: state_tree.put_back(self.state, target))
        # Last, because a data loader draws random numbers when it is restored.
        team.run(lambda: rng.restore(target[rng_key]) if rng_key else None)
        if with_rng and team.size > record.world_size:
            warn(
                f"Step {step} has RNG state for {record.world_size} of these {team.size} ranks. "
                "The others keep the state that they had."
            )

    def _planner(self) -> LocalityLoadPlanner:
        options = self.job.options
        if not (rename := options.given.get("rename")):
            return options.make(LocalityLoadPlanner)
        return options.make(
            LocalityLoadPlanner,
            rename=lambda key: key if key.startswith(rng.KEY_PREFIX) else renamed(key, rename),
        )

    def _reader(self, record: Record, run: Run) -> CheckpointReader:
        place, step = self.job.place, record.step
        name = run.name_for(step, record.id, in_mirror=False)
        # A node that missed a rollback has the abandoned save under that name.
        if place.is_local():
            with suppress(MissingFileError, CorruptCheckpointError):
                if run_files.read(place.open().child(name), RECORD, Record).id != record.id:
                    name = run.name_for(step, None, in_mirror=False)
        fallback = None
        if any(folder.in_mirror and folder.id == record.id for folder in run.folders):
            fallback = place.path_of(run.name_for(step, record.id, in_mirror=True), in_mirror=True)
        return self.job.options.make(CheckpointReader, path=place.path_of(name), fallback=fallback)

    def _optimizer_outlines(self, reader: CheckpointReader) -> dict[state_tree.Path, Outline]:
        """What the checkpoint has of each TrainState's optimizer, as far as a rank can tell."""
        team = self.job.team
        paths = [
            path
            for path, each in state_tree.statefuls(self.state)
            if isinstance(each, TrainState) and each.optimizer is not None
        ]
        if self.job.options.given.get("rename"):
            return {}
        wanted = team.gather(lambda: paths, lambda all_paths: {p for of in all_paths for p in of})
        if not wanted:
            return {}

        def read() -> dict[state_tree.Path, Outline]:
            with suppress(CheckpointError):  # The load will say what is wrong.
                metadata = reader.read_metadata()
                return {path: _outline(metadata, path) for path in wanted}
            return {}

        # Rank 0 may be on a new node, whose disk is empty.
        return team.decide(read) or team.gather(read, lambda found: next(filter(None, found), {}))


def _outline(metadata: Any, path: state_tree.Path) -> Outline:
    prefix = (*map(str, path), "optimizer")
    outline = {}
    for key, saved_path in (metadata.planner_data or {}).items():
        if saved_path[: len(prefix)] == prefix:
            entry = metadata.state_dict_metadata[key]
            is_tensor = isinstance(entry, TensorStorageMetadata)
            form = (entry.size, entry.properties.dtype) if is_tensor else None
            outline[saved_path[len(prefix) :]] = form
    return outline
