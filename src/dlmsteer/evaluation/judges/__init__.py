"""Judges, which say what class a text belongs to."""
