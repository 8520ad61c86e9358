"""Scripts that measure the figures in docs/. Run each as `python -m benchmarks.NAME`."""
