"""Loads and exports every architecture of transformers, and compares with that library."""

import copy
import functools
import json
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    TrainState,
    load_full,
    save_full,
)
from tests.campaigns.tiny_models import model_class, tiny_model
from tests.cli.support import CliRunner, app
from tests.full_state.support import GARBAGE, spoiled, tensors_of, ties_of
from tests.support import bits, our_warnings

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class NoReferenceError(Exception):
    """transformers itself cannot do it."""


def by_transformers(function, *arguments, **options):
    torch.use_deterministic_algorithms(True, warn_only=True)  # Memory that it leaves is then NaN.
    try:
        return function(*arguments, **options)
    except Exception as error:
        raise NoReferenceError(repr(error)) from error
    finally:
        torch.use_deterministic_algorithms(False)


def uninitialised(model):
    return {key for key, each in tensors_of(model).items() if each.isnan().any()}


@contextmanager
def warning_if(is_expected):
    """Where `from_pretrained` leaves a tensor without values, `load_full` must say so."""
    with our_warnings() as messages:
        yield
    assert bool(messages) == bool(is_expected), (messages, is_expected)
    assert all("set them yourself" in each for each in messages), messages


def assert_equal(ours, theirs, what):
    differing = sorted(k for k in {*ours, *theirs} if ours.get(k, ...) != theirs.get(k, ...))
    if differing:
        key = differing[0]
        example = f"{ours.get(key)!r:.120} for {theirs.get(key)!r:.120}"
        raise AssertionError(f"{len(differing)} {what} differ, such as {key}: {example}")


def files_in(folder):
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    configs = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
    return bits(tensors) | {f"{n}:{k}": v for n, each in configs.items() for k, v in each.items()}


class Architecture:
    """Each check passes, or raises."""

    def __init__(self, kind, folder):
        self.folder, self.model = folder, by_transformers(tiny_model, kind)
        self.cls, self.source = type(self.model), folder / "source"
        by_transformers(copy.deepcopy(self.model).save_pretrained, self.source)
        self.opened = functools.cache(self._opened)
        # `from_pretrained` resets a few constants, such as a padding row. Real files have them so.
        if bits(settled := self.opened("float32").state_dict()) != bits(self.model.state_dict()):
            self.model.load_state_dict(settled)
            copy.deepcopy(self.model).save_pretrained(self.source)

    def checks(self):
        for name in DTYPES:
            for check in (self.load, self.save, self.export):
                yield f"{check.__name__} {name}", functools.partial(check, name)
        if self.model.base_model is not self.model:
            yield "new head", self.new_head

    def load(self, dtype):
        theirs = self.opened(dtype)
        ours = self._emptied(DTYPES[dtype])
        with warning_if(uninitialised(theirs)):
            load_full(self.source, ours)
        self._assert_loaded(ours, theirs, set())

    def save(self, dtype):
        theirs = self._saved(dtype)
        save_full(
            ours := self.folder / f"ours {dtype}", self.opened("float32"), dtype=DTYPES[dtype]
        )
        assert_equal(files_in(ours), files_in(theirs), "tensors and settings")

    def export(self, dtype):
        theirs, run, ours = self._saved(dtype), self.folder / "run", self.folder / f"cli {dtype}"
        if not run.exists():
            with Checkpointer(run) as checkpoints:
                checkpoints.save(1, {"net": TrainState(self.opened("float32"))})
        command = ["convert", str(run), str(ours), "--format=hf", f"--dtype={dtype}"]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        if result.exit_code:
            raise CheckpointError(result.stderr)
        assert "warning: " not in result.stderr, result.stderr
        assert_equal(files_in(ours), files_in(theirs), "tensors and settings")

    def new_head(self):
        base = self.folder / "base"
        by_transformers(lambda: copy.deepcopy(self.model).base_model.save_pretrained(base))
        options = {"config": self._config(), "output_loading_info": True}
        theirs, notes = by_transformers(self.cls.from_pretrained, base, **options)
        ours = self._emptied(torch.float32)
        with warning_if(uninitialised(theirs)):
            result = load_full(base, ours, strict=False)
        empty = {key for key, each in tensors_of(theirs).items() if not each.numel()}
        assert {*result.missing_keys} - empty == notes["missing_keys"] - empty, (result, notes)
        ties = ties_of(theirs)
        new = {*notes["missing_keys"], *(k for k in ties if ties[k] in notes["missing_keys"])}
        self._assert_loaded(ours, theirs, new)

    def _assert_loaded(self, ours, theirs, new):
        """The `new` tensors are random, so only their kinds of distribution can be compared."""
        got, expected = tensors_of(ours), tensors_of(theirs)
        # The target has chosen its dtypes.
        expected = {key: each.to(got.get(key, each).dtype) for key, each in expected.items()}
        for key in (left := uninitialised(theirs)):
            del got[key], expected[key]
        for key in new - left:
            mine, other = got.pop(key).double(), expected.pop(key).double()
            assert not (mine == GARBAGE).any(), f"{key} is not initialised"
            if other.numel() > 50 and other.isfinite().all():
                spread, distance = other.std(), (mine.mean() - other.mean()).abs()
                assert distance <= spread, f"{key} is initialised around another value"
                assert spread / 2 <= mine.std() <= spread * 2, f"{key} has another spread"
        assert_equal(bits(got), bits(expected), "tensors")
        assert_equal(ties_of(ours), ties_of(theirs), "ties")

    def _config(self):
        return by_transformers(self.cls.config_class.from_pretrained, self.source)

    def _opened(self, dtype):
        torch.manual_seed(0)
        options = {"dtype": DTYPES[dtype], "output_loading_info": True}
        model, notes = by_transformers(self.cls.from_pretrained, self.source, **options)
        if any(notes.values()):
            raise NoReferenceError(f"it does not open its own files: {notes}")
        for key, own in self.model.named_buffers():  # Some of its rules make floats of counters.
            if not own.is_floating_point():
                model.get_buffer(key).data = model.get_buffer(key).to(own.dtype)
        return model

    def _saved(self, dtype):
        if not (folder := self.folder / f"theirs {dtype}").exists():
            by_transformers(copy.deepcopy(self.opened(dtype)).save_pretrained, folder)
        return folder

    def _emptied(self, dtype):
        with torch.device("meta"):
            model = by_transformers(self.cls._from_config, self._config(), dtype=dtype)
        spoiled(model, GARBAGE)
        torch.manual_seed(0)
        return model


def outcomes(kind):
    """Yields each check's name, its verdict, and the reason for that."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", CheckpointWarning)
        try:
            architecture = Architecture(kind, Path(folder))
        except NoReferenceError as error:
            yield "build", "no reference", str(error)
            return
        for name, check in architecture.checks():
            try:
                check()
                yield name, "equal", ""
            except NoReferenceError as error:
                yield name, "no reference", str(error)
            except CheckpointError as error:
                yield name, "refused", str(error)
            except Exception as error:
                yield name, "WRONG", f"{type(error).__name__}: {error}"


def cause_of(refusal):
    """The message without the names and numbers in it."""
    return re.sub(r"('[^']*'(, | and )?)+|\d+", "_", " ".join(refusal.split()))[:160]


def main(kinds):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("dcp_ext").disabled = True
    counts, refusals = Counter(), defaultdict(set)
    for kind in kinds or transformers.CONFIG_MAPPING.keys():
        try:
            if model_class(kind) is None:  # such as the config of one tower
                continue
        except (ImportError, AttributeError, ValueError):
            continue
        found = defaultdict(list)
        for name, verdict, reason in outcomes(kind):
            counts[f"checks {verdict}"] += name != "build"
            found[verdict, " ".join(reason.split())[:300]].append(name)
            if verdict == "refused":
                refusals[cause_of(reason)].add(kind)
        counts["compared" if {v for v, _ in found} != {"no reference"} else "not built"] += 1
        for (verdict, reason), names in found.items():
            print(kind, verdict, f"({', '.join(names)})" if reason else "", reason, flush=True)
    for cause, refused in refusals.items():
        print(f"Refused: {cause}\n    {', '.join(sorted(refused))}")
    print(dict(counts))
    return bool(counts["checks WRONG"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
