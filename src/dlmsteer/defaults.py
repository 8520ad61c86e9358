"""Defaults that the library and the command line share. This module imports no library, so `--help` stays fast."""

from pathlib import Path

VERSION = "0.2.0"  # of the package. Journals and cached results are tied to it
MODEL = "answerdotai/ModernBERT-large"
MIN_DOCS = 3  # texts that must share a word for `fit` to store it; in a parallel corpus, two share every name
BIAS_TOKENS = 300  # in a `logit_bias`, since APIs limit its size
ACTIVATION_TEXTS = 100  # per class
CLASSIFIER_BASE = "sentence-transformers/all-MiniLM-L12-v2"
PERPLEXITY_MODEL = "openai-community/gpt2"
BUILTINS = tuple(sorted(path.stem for path in Path(__file__).parent.glob("attributes/builtin/*.toml")))
DRAFTER = "ibm-granite/granite-3.3-2b-instruct"
DIFFUSION = "diffusion"  # as a model or a drafter: the default model, with the adapter that ships in the package
REWRITER_FOLDER = Path(__file__).parent / "models" / "rewriter"  # that adapter
CRITIC = "HuggingFaceTB/SmolLM2-360M-Instruct"
VERIFIER = "MoritzLaurer/DeBERTa-v3-large-mnli-fever-anli-ling-wanli"

REWRITE_STATUSES = {
    "already": "The text is on target, and is unchanged.",
    "reached": "The rewrite passed every check.",
    "closer": "The text has changed, but the checks have a doubt about it.",
    "kept": "No rewrite passed the checks, so the text is unchanged.",
}
