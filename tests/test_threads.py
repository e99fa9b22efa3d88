import threading

import pytest

from dcp_ext.fs.local import LocalDirectory
from dcp_ext.threads import side_by_side
from tests.support import MiB


def test_a_failure_stops_the_items_that_are_left():
    begun = []

    def fail(item):
        begun.append(item)
        raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        side_by_side(fail, range(100), 3)
    assert 1 <= len(begun) <= 3


@pytest.mark.parametrize(("size", "threads"), [(MiB, 1), (100 * MiB, 3)])
def test_only_large_local_files_are_handled_side_by_side(tmp_path, size, threads):
    for name in "abc":
        with open(tmp_path / name, "wb") as file:
            file.truncate(size)
    barrier, seen = threading.Barrier(threads, timeout=30), set()

    def meet(_):
        seen.add(threading.get_ident())
        barrier.wait()

    LocalDirectory(tmp_path).for_each_file(["a", "b", "c"], meet)
    assert len(seen) == threads
