"""The benchmarks that measure the figures in docs/. `python -m benchmarks --help` lists them."""
