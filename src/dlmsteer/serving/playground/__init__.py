"""The page at /."""

from dlmsteer.serving.playground.page import mount

__all__ = ["mount"]
