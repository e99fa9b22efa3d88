"""Pausing the garbage collector."""

import gc

from dcp_ext.pauses import collector_paused


def test_a_pause_that_began_inside_another_does_not_leave_the_collector_off(monkeypatch):
    def isenabled_until_the_other_ends():
        gc.enable()
        return False

    gc.disable()  # as another thread's pause does
    monkeypatch.setattr(gc, "isenabled", isenabled_until_the_other_ends)
    collector_paused(monkeypatch.undo)()
    assert gc.isenabled()
