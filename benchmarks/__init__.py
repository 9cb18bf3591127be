"""Benchmarks, each beside its peer in one run. `python -m benchmarks [NAME ...]` runs them and stores the results."""
