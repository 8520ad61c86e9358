"""Proposers, each of which turns passages into candidates."""
