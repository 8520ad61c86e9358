"""Runs over many inputs: reading them, run files and their journals, and Ray workers."""
