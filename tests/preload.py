"""What a fork server imports, so that none of its children has to."""

import contextlib
import gc
import importlib

import dcp_ext


def preload(*modules):
    gc.disable()
    for name in modules:
        with contextlib.suppress(ImportError):  # `make test-gpu` runs without the optional ones.
            importlib.import_module(name)
    gc.freeze()  # A child's collector would otherwise scan, and so copy, all of the server's heap.
    gc.enable()


preload(
    "hypothesis.strategies",
    "numpy.ma",
    "s3fs",
    "torch._dynamo",
    "torch.distributed.run",
    "torch.utils.serialization",
    "tests.cli.support",
    "tests.deltas",
    "tests.ranks",
    "tests.remote.servers",
    "tests.runs",
    "tests.training",
)
for name in dcp_ext.__all__:
    getattr(dcp_ext, name)
