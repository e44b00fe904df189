"""Benchmarks and profiles. Run them from a checkout, as `python -m perf.NAME`."""
