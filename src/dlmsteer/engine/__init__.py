"""Rows, the processes that step them, and the scheduler that picks which rows share each step."""
