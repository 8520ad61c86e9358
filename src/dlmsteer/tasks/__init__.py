"""The tasks: generating, infilling and rewriting. Each turns requests into the engine's jobs, and yields events."""
