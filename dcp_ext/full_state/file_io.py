"""What both formats need of a directory: to publish a file, and to read one in parts."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from dcp_ext.errors import CheckpointNotFoundError
from dcp_ext.fs.directory import Directory, temporary_name
from dcp_ext.tensors.buffers import Bytes, MiB

STEP = 32 * MiB  # A remote directory copies what one call reads or writes.


@contextmanager
def published(directory: Directory, name: str, size: int) -> Iterator[Callable[[Bytes], None]]:
    """Yields a function that appends. The file appears only if the body succeeds."""
    directory.prepare()
    directory.check_can_publish(lambda: temporary_name(name))
    file = directory.publish(name, size)

    def append(data: Bytes) -> None:
        for start in range(0, len(data), STEP):
            file.write([data[start : start + STEP]])

    try:
        yield append
        file.close()
    except BaseException:
        file.discard()
        raise


def read_into(directory: Directory, name: str, offset: int, out: Bytes) -> None:
    with closing(directory.reader(name)) as reader:
        for start in range(0, len(out), STEP):
            reader.read_into(offset + start, [out[start : start + STEP]])


def size_of(directory: Directory, name: str) -> int:
    if (size := directory.size(name)) is None:
        raise CheckpointNotFoundError(f"There is no file at {directory.url_of(name)!r}.")
    return size
