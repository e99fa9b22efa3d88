"""torchrun's own agent, which forks its workers, so that none of them imports torch again.

The tests of what a signal does to a job start the real command instead.
"""

import runpy
import signal
import sys

import torch
from torch.distributed import run


def run_agent(*arguments):
    """Takes the arguments of `torchrun`. Call it in a process of its own."""
    options = run.parse_args(["--start-method=fork", "--run-path", *map(str, arguments)])
    options.training_script_args.insert(0, options.training_script)
    options.training_script = __file__
    run.run(options)


def _run_worker():
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)  # The fork has copied the agent's handlers.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    del sys.argv[0]
    try:
        if sys.argv[0].endswith(".py"):
            runpy.run_path(sys.argv[0], run_name="__main__")
        else:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if end.code:  # The agent waits for a worker that succeeds to return.
            raise


if __name__ == "__main__":
    _run_worker()
