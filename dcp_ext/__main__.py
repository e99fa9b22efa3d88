"""Runs `dcp-ext` as `python -m dcp_ext`."""

from dcp_ext.cli.app import main

main()
