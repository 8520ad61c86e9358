"""What is known of a style: counts, scores and their files. `builtin/` holds data and no code."""
