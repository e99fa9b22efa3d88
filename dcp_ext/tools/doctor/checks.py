"""The doctor's checks, in their order. Every rank runs them all, and gets the same results."""

import fcntl
import functools
import os
import platform
import resource
import shutil
import socket
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any, Literal

import fsspec
import msgspec
import torch
import torch.distributed as dist

from dcp_ext.compat.torch_version import NEWEST_TESTED, is_tested
from dcp_ext.distributed.gloo import Connection, collective_neighbours
from dcp_ext.errors import CheckpointError
from dcp_ext.fs.directory import Directory, temporary_name
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.locations import normalise
from dcp_ext.fs.secrets import scrub
from dcp_ext.save.slab import Slab, can_pin
from dcp_ext.tensors.buffers import MiB, empty_bytes
from dcp_ext.tools.checkpoint import open_directories
from dcp_ext.tools.doctor.ranks import RankLostError, Ranks, StepFailedError, StorageFailedError
from dcp_ext.tools.doctor.round_trips import RoundTrips, Timing
from dcp_ext.tools.text import consecutive, counted, human_size, span
from dcp_ext.version import __version__

_TIME_FOR_CHECKS, _TIME_TO_TIDY, _TIME_TO_CONNECT = 35.0, 5.0, 10.0
_AS_FAST = 1.1
_TIMED_SIZES = (4 * MiB, 32 * MiB, 256 * MiB)  # on each rank, for as long as they are quick
_SPARE_DESCRIPTORS = 512
_PINNED_SIZE = 256 * MiB
_SIOCGIFADDR = 0x8915

_REPORT_IT = "If the checks above are fine, report this with the output of --json."
_SEE_TO_STORAGE = "Check the storage's free space, its quota and its speed."
_SEE_TO_SPEED = "Fix what is slow above."
_ADVICE = {  # for when a check raises
    "memory": "Raise the memory limits of the job or its container.",
    "process group": "Training would fail too. For NCCL, set NCCL_DEBUG=INFO and "
    "NCCL_SOCKET_IFNAME.",
    "directory": "Check that the path can be written to. For a URL, check the endpoint and the "
    "credentials.",
    "storage": "A save must create, rename or replace, list, read and remove files there.",
    "rates": "Check the free space and the quota.",
}


class CheckResult(msgspec.Struct):
    """What one check has found, and what to do about it."""

    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    advice: str = ""
    figures: dict[str, Any] = {}


class Doctor:
    """Checks a cluster and a path, in a scratch folder there."""

    def __init__(self, ranks: Ranks, path: str, storage_options: Mapping[str, Any]) -> None:
        self._ranks, self._path, self._options = ranks, normalise(path), storage_options
        nonce = ranks.channel.put_first("nonce", uuid.uuid4().hex.encode())
        self._name = f"dcp-ext-doctor-{nonce.decode()}"
        scratch = f"{str(self._path).rstrip('/')}/{self._name}"
        self._trips = RoundTrips(scratch, storage_options, ranks.device)
        self._scratch: Directory | None = None
        self._created: list[LocalDirectory] = []  # what `path` lacked, from the inside out
        self._is_leader = True  # of the ranks that share its directory

    def examine(self) -> Iterator[tuple[str, CheckResult]]:
        """Runs the checks, and yields each one's name and result. It removes what it wrote."""
        ranks, passed = self._ranks, set[str]()
        ranks.allow(_TIME_FOR_CHECKS)
        try:
            for name, check, needs in self._checks():
                if lacking := [each for each in needs if each not in passed]:
                    result = CheckResult("skipped", f"It needs the check {lacking[0]!r} to pass.")
                elif ranks.is_out_of_time:
                    result = CheckResult("failed", "No time was left for it.", _SEE_TO_SPEED)
                else:
                    result = self._attempt(check, _ADVICE.get(name))
                if result.status in ("ok", "warning"):
                    passed.add(name)
                yield name, result
            ranks.allow(_TIME_TO_TIDY)
            if "directory" in passed or isinstance(self._scratch, LocalDirectory):
                advice = f"Remove the folder {self._name!r} from the path, wherever it is left."
                yield "clean-up", self._attempt(self._clean_up, advice)
        except BaseException as error:
            ranks.let_step_end()
            with suppress(CheckpointError):
                self._remove_scratch()
            if not isinstance(error, RankLostError):
                raise
            advice = f"See that rank's log. It may have left a folder {self._name!r} in the path."
            yield "ranks", CheckResult("failed", str(error), advice)

    def _checks(self) -> Iterator[tuple[str, Callable[[], CheckResult], tuple[str, ...]]]:
        """Yields each check with its name, and with the checks that must have passed before it."""
        yield "versions", self._versions, ()
        yield "descriptors", self._descriptors, ()
        yield "memory", self._memory, ()
        yield "gloo", self._gloo, ()
        yield "process group", self._process_group, ("gloo",)
        yield "directory", self._directory, ()
        yield "storage", self._storage, ("directory",)
        trips = self._trips
        kinds = trips.plain, trips.compressed, trips.background, trips.resharded, trips.full_state
        for kind in kinds:
            check = functools.partial(self._round_trip, kind)
            yield kind.__name__.replace("_", " "), check, ("process group", "storage")
        yield "rates", self._rates, ("plain",)

    def _attempt(self, check: Callable[[], CheckResult], advice: str | None) -> CheckResult:
        try:
            return check()
        except StepFailedError as error:
            is_storages = isinstance(error, StorageFailedError)
            advice = advice or (_SEE_TO_STORAGE if is_storages else _REPORT_IT)
            return CheckResult("failed", scrub(str(error), str(self._path), self._options), advice)

    def _versions(self) -> CheckResult:
        def look() -> dict[str, str]:
            packages = {"dcp_ext": __version__, "torch": str(torch.__version__)}
            return packages | {"fsspec": fsspec.__version__, "Python": platform.python_version()}

        first, *others = self._ranks.each(look)
        detail = ", ".join(map(" ".join, first.items()))
        if odd := [rank for rank, found in enumerate(others, 1) if found != first]:
            theirs = ", ".join(map(" ".join, others[odd[0] - 1].items()))
            detail += f"; but rank {odd[0]} has {theirs}"
            return CheckResult("failed", detail, "Install the same versions on every node.", first)
        if not is_tested():
            advice = f"dcp_ext was tested up to torch {NEWEST_TESTED}. Mind the round trips below."
            return CheckResult("warning", detail, advice, first)
        return CheckResult("ok", detail, figures=first)

    def _descriptors(self) -> CheckResult:
        limit = min(self._ranks.each(lambda: resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
        detail, figures = f"A rank may open {limit:,} files and sockets.", {"limit": limit}
        # Rank 0 has a socket to every rank.
        if limit < (needed := self._ranks.size + _SPARE_DESCRIPTORS):
            advice = f"Raise `ulimit -n` to {needed} or more."
            return CheckResult("warning", detail, advice, figures)
        return CheckResult("ok", detail, figures=figures)

    def _memory(self) -> CheckResult:
        device = self._ranks.device

        def look() -> tuple[float, int, bool]:
            lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
            pins = False
            if can_pin(device):
                with warnings.catch_warnings(record=True):
                    pins = Slab(_PINNED_SIZE, is_shared=False, pinned_for=device).is_pinned
            limit = float("inf") if lockable < 0 else lockable
            return limit, shutil.disk_usage("/dev/shm").free, pins

        lockable, shared, pins = map(min, zip(*self._ranks.each(look), strict=True))
        figures = {"lockable_bytes": lockable, "free_shared_bytes": shared, "pins": pins}
        detail = (
            f"`ulimit -l` is {'unlimited' if lockable == float('inf') else human_size(lockable)}. "
            f"/dev/shm has {human_size(shared)} free, for background_type='process'. "
        )
        if not can_pin(device):
            return CheckResult("ok", f"{detail}No CUDA device, so nothing is pinned.", "", figures)
        detail += f"{human_size(_PINNED_SIZE)} could {'' if pins else 'not '}be pinned."
        advice = "" if pins else "Background saves will stall longer. Set `ulimit -l unlimited`."
        return CheckResult("ok" if pins else "warning", detail, advice, figures)

    def _gloo(self) -> CheckResult:
        ranks = self._ranks
        if ranks.size == 1:
            detail = "There is one rank. Run it under torchrun to check the network."
            return CheckResult("ok", detail)
        neighbours = collective_neighbours(ranks.rank, ranks.size)
        connection = Connection(ranks.rank, ranks.size, neighbours)
        connect = functools.partial(connection.open, ranks.channel, "all", _TIME_TO_CONNECT)
        try:
            ranks.each(lambda: connect(group_timeout=_TIME_FOR_CHECKS))
        except StepFailedError as error:
            hosts = list(dict.fromkeys(ranks.each(_network)))
            advice = (
                f"{' '.join(hosts[:4])} Until then, background saves fail and loads are slower."
            )
            return CheckResult("failed", f"{error}.", advice, {"hosts": hosts})
        return CheckResult("ok", f"{ranks.size} ranks connect.")

    def _process_group(self) -> CheckResult:
        ranks = self._ranks
        # NCCL refuses two ranks on one device.
        is_native = all(ranks.each(lambda: ranks.has_own_device))
        backend = dist.get_default_backend_for_device(ranks.device) if is_native else "gloo"

        def all_reduce() -> None:
            store, timeout = dist.PrefixStore("default", ranks.store), timedelta(minutes=2)
            dist.init_process_group(backend, None, timeout, ranks.size, ranks.rank, store)
            dist.all_reduce(total := torch.ones(1, device=ranks.device))
            if total.item() != ranks.size:
                raise CheckpointError(f"An all-reduce of ones gave {total.item()}.")

        ranks.each(all_reduce)
        detail = f"{backend} works on {counted(ranks.size, 'rank')}, on {ranks.device.type}."
        return CheckResult("ok", detail, figures={"backend": backend, "device": ranks.device.type})

    def _directory(self) -> CheckResult:
        """Creates the scratch folder, and finds out which ranks share it."""
        ranks = self._ranks

        def open_scratch() -> None:
            [parent] = open_directories([self._path], self._options)
            if isinstance(parent, LocalDirectory):
                lineage = (parent.path, *parent.path.parents)
                self._created = [LocalDirectory(p) for p in lineage if not os.path.lexists(p)]
            self._scratch = parent.child(self._name)

        def sign() -> None:
            self._folder().prepare()
            self._folder().mark(str(ranks.rank))

        for step in (open_scratch, sign):
            ranks.each(step)
        sharing: dict[int, list[int]] = defaultdict(list)
        for rank, lowest in enumerate(ranks.each(lambda: min(map(int, self._folder().names())))):
            sharing[lowest].append(rank)
        self._is_leader, groups = ranks.rank in sharing, list(sharing.values())
        if len(groups) == 1:
            return CheckResult("ok", "All ranks share it.", figures={"sharing": groups})
        spans = [",".join(map(span, consecutive(group))) for group in groups[:8]]
        listed = "; ".join(spans) + ("; ..." if len(groups) > 8 else "")
        detail = f"It is {len(groups)} directories, of the ranks {listed}."
        if not self._folder().is_local:
            advice = "A URL must lead all ranks to one place. Check each node's endpoint."
            return CheckResult("failed", detail, advice, {"sharing": groups})
        advice = "A lost node takes its files with it. Pass mirror=, or use shared storage."
        return CheckResult("warning", detail, advice, {"sharing": groups})

    def _storage(self) -> CheckResult:
        found = self._ranks.each(lambda: _abilities(self._folder()) if self._is_leader else {})
        abilities = {name: all(each.get(name, True) for each in found) for name in found[0]}
        detail = "; ".join(f"{name}: {'yes' if has else 'no'}" for name, has in abilities.items())
        if abilities["file times"]:
            return CheckResult("ok", detail, figures=abilities)
        advice = "What a crashed save leaves behind may have to be removed by hand."
        return CheckResult("warning", detail, advice, abilities)

    def _round_trip(self, run: Callable[[], None]) -> CheckResult:
        self._ranks.each(run)
        return CheckResult("ok", "Saved, and loaded back bit for bit.")

    def _rates(self) -> CheckResult:
        for size in _TIMED_SIZES:
            times = self._ranks.each(functools.partial(self._trips.timed, size))
            saving = max(each.saving.seconds for each in times)
            loading = max(each.loading for each in times)
            if saving + loading > 0.75:
                break
        total = size * self._ranks.size
        write, read = total / saving, total / loading
        detail = (
            f"Wrote {human_size(total)} at {human_size(write)}/s, and read it at "
            f"{human_size(read)}/s, over all ranks."
        )
        rates = {"bytes": total, "write_bytes_per_second": write, "read_bytes_per_second": read}
        if not self._folder().is_local:
            return CheckResult("ok", detail, figures=rates)
        verdict, figures = _judge_direct_io(times, total)
        return CheckResult("ok", f"{detail} {verdict}", figures=rates | figures)

    def _clean_up(self) -> CheckResult:
        self._ranks.each(lambda: self._remove_scratch() if self._is_leader else None)
        return CheckResult("ok", "All that the doctor wrote is removed.")

    def _remove_scratch(self) -> None:
        if self._scratch:
            self._scratch.remove_tree()
        for directory in self._created:
            if os.path.isdir(directory.path):
                directory.remove_if_empty()

    def _folder(self) -> Directory:
        assert self._scratch
        return self._scratch


def _judge_direct_io(times: list[Timing], total: int) -> tuple[str, dict[str, Any]]:
    """Returns advice on `direct_io`, and the figures behind it."""
    direct = [each.saving_directly for each in times if each.saving_directly]
    if len(direct) < len(times):
        return "Direct I/O is refused, so leave direct_io out.", {"use_direct_io": False}
    seconds = max(each.seconds for each in direct)
    cpu = sum(each.cpu_seconds for each in direct) / sum(each.saving.cpu_seconds for each in times)
    is_better = cpu < 1 and seconds < _AS_FAST * max(each.saving.seconds for each in times)
    verdict = (
        f"With direct I/O it wrote at {human_size(total / seconds)}/s, for {cpu:.0%} of the CPU "
        f"time, so {'pass direct_io=True' if is_better else 'leave direct_io out'}."
    )
    figures = {"direct_write_bytes_per_second": total / seconds, "direct_cpu_share": cpu}
    return verdict, figures | {"use_direct_io": is_better}


def _abilities(folder: Directory) -> dict[str, bool]:
    """Tries out what the storage can do. Raises if it lacks something that a save needs."""
    folder.check_can_publish(lambda: temporary_name("file"))
    for content in (b"old", b"replaced"):
        folder.replace("file", content)
    with closing(folder.reader("file")) as reader:
        reader.read_into(2, [part := empty_bytes(5)])
    if bytes(part) != b"place":
        raise CheckpointError("A file that was replaced did not have its new content.")
    has_times = folder.modified("file") is not None
    abilities = {"replacing": True, "ranges": True, "file times": has_times}
    folder.remove("file")
    if isinstance(folder, LocalDirectory):
        (inner := folder.child("folder")).prepare()
        abilities["exclusive create"] = inner.mark("file") and not inner.mark("file")
        abilities["folder rename"] = folder.move_if_possible("folder", "moved")
    return abilities


def _network() -> str:
    """Describes how gloo chooses this host's address: by its name, unless told an interface."""
    host, interfaces = socket.gethostname(), ", ".join(_interfaces())
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return f"{host} has the interfaces {interfaces}, and GLOO_SOCKET_IFNAME is {chosen!r}."
    address = "nothing"
    with suppress(OSError):
        address = socket.gethostbyname(host)
    return f"The name {host} resolves to {address}, and it has the interfaces {interfaces}."


def _interfaces() -> Iterator[str]:
    """Yields each network interface that has an IPv4 address, with that address."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                yield f"{name} ({socket.inet_ntoa(answer[20:24])})"
