"""Fuzzes one parser with atheris: `python -m tests.campaigns.fuzz PARSER [SECONDS]`."""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dcp_ext"], enable_loader_override=False):
    from dcp_ext import CheckpointError
    from tests.campaigns.parsers import PARSERS


def main(name, seconds=600):
    parse, samples = PARSERS[name]

    def only_our_errors(data):
        with contextlib.suppress(CheckpointError):
            parse(data)

    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    for number, sample in enumerate(samples()):
        (corpus / str(number)).write_bytes(sample)
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048", "-max_len=8192"]
    atheris.Setup([name, *limits, f"-artifact_prefix={corpus}/", str(corpus)], only_our_errors)
    atheris.Fuzz()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
