"""Each benchmark is `python -m benchmarks.NAME`."""
