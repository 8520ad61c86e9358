"""Defaults that the library and the command line share. This module imports nothing, so `--help` stays fast."""

MODEL = "answerdotai/ModernBERT-large"
BATCH_SIZE = 16
