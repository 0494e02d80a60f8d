"""The benchmark: `python -m bench --help`. docs/benchmark.md describes its method."""
