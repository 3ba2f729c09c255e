"""Benchmarks of fedserve beside its floors and peers: `python -m bench --help`."""
