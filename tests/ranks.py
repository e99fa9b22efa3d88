"""Runs a function on real gloo or NCCL ranks, and watches which files they open."""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing import connection, forkserver
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dcp_ext import CheckpointWarning
from tests.warning_guard import divert, pass_on

_DEADLINE = 120
_SHOW_STACKS = signal.SIGRTMIN

# For the default group. The second has no backend for the CPU, as in a job that has only NCCL.
BACKENDS = ["gloo", "cuda:gloo"]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])
_framework_server = forkserver.ForkServer()
_framework_server.set_forkserver_preload(["tests.preload_frameworks"])
_starting = threading.Lock()


def fork(function, *args, frameworks=False):
    """A started process that runs `function(*args)`, and has torch and dcp_ext imported already.

    With `frameworks` it also has transformers, peft, Lightning and other people's optimizers.
    """
    process = _context.Process(target=function, args=args)
    with _starting, pytest.MonkeyPatch.context() as patch:
        if frameworks:  # A context has no way to choose its server.
            connect = _framework_server.connect_to_new_process
            patch.setattr(forkserver, "connect_to_new_process", connect)
        process.start()
    return process


def redirect(**files):
    """Appends this process's `stdout` or `stderr`, and its children's, to a file."""
    for stream, path in files.items():
        with open(path, "a") as file:
            os.dup2(file.fileno(), {"stdout": 1, "stderr": 2}[stream])


def run_ranks(
    world_size,
    function,
    *args,
    may_die=False,
    timeout=2 * _DEADLINE,
    deadline=_DEADLINE,
    backend="gloo",
    frameworks=False,
):
    """Each rank's result of `function(rank, *args)`; with `may_die`, None for a killed rank.

    `timeout` is the job's, and the ranks count as hung after `deadline` seconds. They then print
    their stacks. Each `CheckpointWarning` that a rank does not catch is given again here, once the
    ranks have ended. `frameworks` is as for `fork`.
    """
    with tempfile.TemporaryDirectory() as rendezvous:
        processes, pipes, connected = [], [], _context.Barrier(world_size)
        for rank in range(world_size):
            ours, theirs = _context.Pipe(duplex=False)
            arguments = (theirs, rendezvous, connected, rank, function, args, timeout, backend)
            processes.append(fork(_main, *arguments, frameworks=frameworks))
            theirs.close()
            pipes.append(ours)
        try:
            return _collect(processes, pipes, may_die, time.monotonic() + deadline)
        finally:
            for process in processes:
                process.kill()
                process.join()
            _pass_on_warnings(rendezvous)


def _collect(processes, pipes, may_die, deadline):
    results = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            hung = [pipes.index(pipe) for pipe in waiting]
            _show_stacks({rank: processes[rank] for rank in hung})
            raise AssertionError(f"ranks {hung} hang")
        for pipe in ready:
            try:
                failure, results[pipe] = pipe.recv()
            except EOFError:
                failure, results[pipe] = None if may_die else "it died", None
            assert failure is None, f"rank {pipes.index(pipe)} failed: {failure}"
    return [results[pipe] for pipe in pipes]


def _show_stacks(processes):
    for rank, process in processes.items():
        print(f"The threads of rank {rank}:", file=sys.stderr, flush=True)
        if process.is_alive():  # A dead rank's child may be what keeps its pipe open.
            os.kill(process.pid, _SHOW_STACKS)
        time.sleep(0.2)  # so that the ranks' lines do not mix


def ranks_share_gpus(world_size):
    return torch.cuda.device_count() < world_size


def _take_a_gpu(rank, world_size):
    """NCCL refuses two ranks on one GPU of a host, so ranks that share pose as separate hosts."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    shares = ranks_share_gpus(world_size)
    if shares:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    index = 0 if shares else rank
    os.environ["LOCAL_RANK"] = str(index)  # Device meshes and frameworks choose the GPU by it.
    torch.cuda.set_device(index)


def _main(pipe, rendezvous, connected, rank, function, args, timeout, backend):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    _record_warnings(rendezvous, rank)
    faulthandler.register(_SHOW_STACKS, sys.__stderr__)
    try:
        if backend == "nccl":
            _take_a_gpu(rank, connected.parties)
        dist.init_process_group(
            backend,
            init_method=f"file://{rendezvous}/store",
            rank=rank,
            world_size=connected.parties,
            timeout=timedelta(seconds=timeout),
        )
        # A rank that leaves the group at once would break the others' connecting. This is no
        # collective, because some groups have no backend for the CPU.
        connected.wait()
        pipe.send((None, function(rank, *args)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    for child in multiprocessing.active_children():
        child.kill()
    time.sleep(_DEADLINE)  # Leaving would break the connections of ranks that are still busy.


def _record_warnings(folder, rank):
    """In a file, which outlasts a killed rank. It is opened before a test can limit or patch."""
    file = open(Path(folder, f"warnings-{rank}"), "ab", buffering=0)  # noqa: SIM115
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", CheckpointWarning)
    divert(lambda text, _: file.write(f"{json.dumps([text, f'rank {rank}'])}\n".encode()))


def _pass_on_warnings(folder):
    for file in sorted(Path(folder).glob("warnings-*")):
        for line in file.read_text().split("\n")[:-1]:  # A kill may have cut the last.
            pass_on(*json.loads(line))


_watchers = []


def _on_audit_event(event, arguments):
    if event == "open" and _watchers and str(arguments[0]).endswith(".distcp"):
        _watchers[-1].add(os.path.basename(arguments[0]))


sys.addaudithook(_on_audit_event)


@contextlib.contextmanager
def data_files_opened():
    """The names of the data files that this process opens, as the interpreter reports them."""
    _watchers.append(set())
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def foreign(names, rank):
    return {name for name in names if not name.startswith(f"__{rank}_")}


def sockets():
    """How many this process holds."""
    return sum(target.startswith("socket:") for target in open_descriptors())


def open_descriptors():
    """What this process's descriptors point to, except those that another thread closes now."""
    targets = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{name}"))
    return targets
