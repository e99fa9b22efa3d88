"""What a fork server does once, so that none of its children has to."""

import gc
import importlib

import dcp_ext

gc.disable()
for name in (
    "numpy.ma",
    "torch._dynamo",
    "torch.distributed.run",
    "torch.utils.serialization",
    "tests.ranks",
    "tests.runs",
    "tests.training",
):
    importlib.import_module(name)
for name in dcp_ext.__all__:
    getattr(dcp_ext, name)
gc.freeze()
gc.enable()
