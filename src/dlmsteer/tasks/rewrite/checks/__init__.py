"""Checks, each of which gives a candidate a probability and a reason."""
