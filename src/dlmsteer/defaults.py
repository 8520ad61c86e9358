"""Defaults that the library and the command line share. This module imports nothing, so `--help` stays fast."""

MODEL = "answerdotai/ModernBERT-large"
ACTIVATION_TEXTS = 100  # per class
CLASSIFIER_BASE = "sentence-transformers/all-MiniLM-L12-v2"
PERPLEXITY_MODEL = "openai-community/gpt2"
BUILTINS = ("reading-level", "politeness", "toxicity", "sentiment")
