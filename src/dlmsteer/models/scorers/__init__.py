"""Scorers: each maps a batch of whole texts to numbers. Rewriting and evaluation share them."""
