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
CHAT_MODEL = "ibm-granite/granite-3.3-2b-instruct"  # drafts and judges the styles that the editor cannot
DIFFUSION = "diffusion"  # as a model, a drafter or a reader: the default model, with one of these two adapters
REWRITER_FOLDER = Path(__file__).parent / "models" / "rewriter"  # paraphrases, for the papers' methods to steer
EDITOR_FOLDER = Path(__file__).parent / "models" / "editor"  # drafts in the built-in styles, and checks texts
CRITIC = "HuggingFaceTB/SmolLM2-360M-Instruct"

REWRITE_STATUSES = {
    "already": "The text is on target, and is unchanged.",
    "reached": "The rewrite passed every check.",
    "closer": "The text has changed, but the checks have a doubt about it.",
    "kept": "No rewrite passed the checks, so the text is unchanged.",
}
