"""Benchmarks: embedckpt and its peers, in turn, as whole processes. `python -m benchmarks --help`."""
