"""What every kind of storage must do alike."""

import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import (
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointReader,
    CheckpointWriter,
    CorruptCheckpointError,
    StorageError,
    UnfinishedCheckpointError,
)
from dcp_ext.fs.directory import FileTooLargeError, MissingFileError
from dcp_ext.tensors.buffers import as_bytes, empty_bytes
from tests.ranks import run_ranks
from tests.remote.servers import BUCKETS, WRITABLE, Place, web
from tests.support import MiB, bits, blank, fails_with, loaded, sample_state, save, weights

writable = pytest.mark.parametrize("place", WRITABLE, indirect=True)


@pytest.fixture(params=[*WRITABLE, "http", "http without ranges"])
def places(request, services, tmp_path):
    """Where to write, and where to read the same files."""
    if request.param in WRITABLE:
        yield (services.place(request.param),) * 2
    else:
        with web(tmp_path, ranges=request.param == "http") as site:
            yield Place(str(tmp_path)) / "run", site / "run"


def large_state(seed=0):
    return sample_state(seed) | {"three parts": weights(17 * MiB // 4, seed=seed)}


def test_a_save_and_an_overwrite_load_and_leave_only_their_files(places):
    written, read = places
    for seed, compression in enumerate([None, "zstd"]):
        state = large_state(seed)
        report = save(state, written.url, compression=compression, **written.keywords)
        assert loaded(state, read.url, **read.keywords) == bits(state)
    assert set(written.directory().names()) == {".metadata", *report.files}
    with fails_with(CheckpointExistsError):
        save(state, written.url, overwrite=False, **written.keywords)


@pytest.mark.parametrize("name", ["step 1/", "läuft/模型", "[a]*{b}", "a+b=c&d@e", "why?#1 50%"])
def test_names_are_taken_literally(places, name):
    written, read = (place / name for place in places)
    if read.url.startswith("http"):  # There, as in a browser, these three have a meaning.
        read = places[1] / name.replace("%", "%25").replace("?", "%3F").replace("#", "%23")
    save(sample_state(), written.url, **written.keywords)
    assert loaded(sample_state(), read.url.rstrip("/"), **read.keywords) == bits(sample_state())
    assert places[0].directory().names() == [name.partition("/")[0]]


def test_a_stock_checkpoint_loads(places, tmp_path):
    written, read = places
    state, directory = large_state(), written.directory()
    dcp.save(state, checkpoint_id=tmp_path / "stock")
    directory.prepare()
    for file in (tmp_path / "stock").iterdir():
        directory.replace(file.name, file.read_bytes())
    assert loaded(state, read.url, **read.keywords) == bits(state)


def test_absence_an_unfinished_save_and_damage_are_told_apart(places):
    written, read = places
    state, directory = sample_state(), written.directory()
    with fails_with(CheckpointNotFoundError, "no checkpoint"):
        loaded(state, read.url, **read.keywords)
    (name,) = save(state, written.url, **written.keywords).files
    assert loaded(state, read.url, **read.keywords) == bits(state)  # No cache remembers the miss.
    content = bytearray(directory.read(name))
    content[MiB] ^= 1
    directory.replace(name, bytes(content))
    with fails_with(CorruptCheckpointError, "fails its checksum"):
        loaded(state, read.url, **read.keywords)
    directory.replace(name, bytes(content[:MiB]))
    with fails_with(CorruptCheckpointError, "cut short"):
        loaded(state, read.url, **read.keywords)
    directory.remove(".metadata")
    with fails_with(UnfinishedCheckpointError):
        loaded(state, read.url, **read.keywords)


def test_files_are_read_whole_in_ranges_and_up_to_a_limit(places):
    written, read = (place.directory() for place in places)
    content = random.Random(0).randbytes(3 * MiB)
    written.prepare()
    written.replace("file", content)
    written.mark("empty")
    assert (read.size("file"), read.size("empty"), read.size("absent")) == (3 * MiB, 0, None)
    assert (read.read("file", 3 * MiB) == content, read.read("empty", 10)) == (True, b"")
    with pytest.raises(FileTooLargeError):
        read.read("file", 3 * MiB - 1)
    with pytest.raises(MissingFileError):
        read.read("absent")
    buffers, reader = [empty_bytes(size) for size in (1, 0, 2 * MiB, 5)], read.reader("file")
    reader.read_into(7, buffers)
    assert b"".join(map(bytes, buffers)) == content[7 : 13 + 2 * MiB]
    with pytest.raises(StorageError):
        reader.read_into(2 * MiB, buffers)
    reader.close()


@writable
@pytest.mark.parametrize("size", [10, 16 * MiB])
def test_a_file_is_published_whole_or_not_at_all(place, size):
    directory, content = place.directory(), random.Random(1).randbytes(size)
    directory.prepare()
    directory.replace("file", b"old")
    for new in (directory.create("other", size), directory.publish("file", size)):
        new.write([as_bytes(content)])
        new.discard()
    assert (directory.names(), directory.read("file")) == (["file"], b"old")
    new = directory.publish("file", 1)  # The expected size is only a hint.
    new.write([as_bytes(content[:3]), as_bytes(content[3:])])
    assert directory.read("file") == b"old"
    new.close()
    assert (directory.names(), directory.read("file") == content) == (["file"], True)


@writable
def test_removing_a_tree_spares_its_neighbours(place):
    root = place.directory()
    for path in ("step*", "step*/deeper", "step1", "step*2"):
        root.child(path).prepare()
        root.child(path).replace("file", b"kept")
    for _ in range(2):
        root.child("step*").remove_tree()
    assert sorted(root.names()) == ["step*2", "step1"]
    assert root.child("step1").read("file") == b"kept"


@pytest.mark.parametrize("place", ["local", "sftp"], indirect=True)
def test_removing_a_tree_follows_no_link(place, tmp_path):
    (tmp_path / "precious").touch()
    on_disk = type(tmp_path)(place.url.rpartition("127.0.0.1")[2])
    (on_disk / "tree").mkdir(parents=True)
    for link in ("tree/link", "link"):
        (on_disk / link).symlink_to(tmp_path)
    for name in ("tree", "link"):
        place.directory().child(name).remove_tree()
    assert (list(on_disk.iterdir()), (tmp_path / "precious").exists()) == ([], True)


@writable
def test_options_survive_pickling_and_reset_and_reach_the_audit_log(place):
    writer = CheckpointWriter(f"{place.url}/unused", audit=f"{place.url}/log", **place.keywords)
    reader, target = (
        CheckpointReader(f"{place.url}/unused", **place.keywords),
        blank(sample_state()),
    )
    writer, reader = pickle.loads(pickle.dumps((writer, reader)))
    dcp.save(sample_state(), storage_writer=writer, checkpoint_id=f"{place.url}/run")
    dcp.load(target, storage_reader=reader, checkpoint_id=f"{place.url}/run")
    assert bits(target) == bits(sample_state())
    assert len((place / "log").directory().names()) == 1


def sharded_state(world_size, seed=0):
    mesh = init_device_mesh("cpu", (world_size,))
    whole = {f"layer{n}": weights(1536, 1024, seed=seed + n) for n in range(3)}
    state = {
        k: distribute_tensor(v, mesh, [Shard(0)], src_data_rank=None) for k, v in whole.items()
    }
    return state | {"replicated": weights(3, MiB // 4, seed=seed), "step": torch.tensor(seed)}


def save_shards(rank, world_size, url, options):
    save(sharded_state(world_size), url, storage_options=options)


def load_shards(rank, world_size, url, options):
    state = sharded_state(world_size)
    return loaded(state, url, storage_options=options) == bits(state)


@pytest.mark.parametrize("place", [*BUCKETS, "sftp"], indirect=True)
def test_two_ranks_save_and_three_load(place):
    run_ranks(2, save_shards, 2, place.url, place.options)
    assert all(run_ranks(3, load_shards, 3, place.url, place.options))
