"""Changing the style of a text that already exists."""
