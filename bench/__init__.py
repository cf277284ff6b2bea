"""Benchmarks. Each runs from a checkout as `python -m bench.NAME`, and in seconds with `--tiny`."""
