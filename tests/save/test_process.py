"""The process that writes a rank's files."""

import gc
import multiprocessing

from dcp_ext.save.process import WriterProcess


def test_it_waits_for_the_save_when_it_is_closed_but_not_when_it_is_collected():
    """The collector may run on the save's own thread, which would then wait for itself."""
    others, waits = set(multiprocessing.active_children()), []
    closed = WriterProcess(lambda: waits.append("closed"))
    dropped = WriterProcess(lambda: waits.append("dropped"))
    dropped.cycle = dropped  # as through the traceback of a failed save
    del dropped
    gc.collect()
    closed.close()
    assert waits == ["closed"]
    assert set(multiprocessing.active_children()) <= others
