"""The sampling loops (masked.py, simplex.py and uniform.py), and the scheduler that batches their steps."""
