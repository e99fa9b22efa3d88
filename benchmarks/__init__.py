"""Compares dcp_ext with stock DCP. See docs/benchmarks.md."""
