"""DLM-SWAI, in the order of the paper's §3: score each token from counts, and add the scores to the logits.

`score_tokens` scores every table, and every process steers with `apply_bias`. The rest of §3.3, which ranks by
confidence, samples and commits, is `step` in engine/masked.py. What we add to the method is in paced.py.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dlmsteer.attributes.score_table import Scoring

Counts = NDArray[np.int64]  # [classes, vocab]: c_k(v), how often the texts of class k have token v
Floats = NDArray[np.float64]


# §3.2, offline score construction


def dirichlet_prior(pooled: Counts, scoring: Scoring) -> Floats:
    """Return the prior mass α̃(v) [vocab]: α times each token's count in all classes, which is taken as at least 1."""
    if scoring.prior == "uniform":
        return np.full(len(pooled), scoring.alpha)
    return scoring.alpha * np.maximum(pooled, 1)


def log_odds(in_class: Floats, in_rest: Floats) -> Floats:
    """Return δ_k(v) of Eq. 1, from c_k(v) + α̃(v) and c_¬k(v) + α̃(v). All are [classes, vocab]."""
    class_total = in_class.sum(axis=1, keepdims=True)  # N_k + A
    rest_total = in_rest.sum(axis=1, keepdims=True)  # N_¬k + A
    return np.log(in_class / (class_total - in_class)) - np.log(in_rest / (rest_total - in_rest))


def z_score(delta: Floats, in_class: Floats, in_rest: Floats) -> Floats:
    """Return s_k(v) = δ_k(v) / √Var[δ_k(v)], which shrinks the unstable log-odds of rare tokens."""
    variance = 1 / in_class + 1 / in_rest
    return delta / np.sqrt(variance)


def score_tokens(counts: Counts, scoring: Scoring) -> NDArray[np.float32]:
    """Return the score table S_k of each class against the rest [classes, vocab]. A token in no class scores 0."""
    pooled = counts.sum(axis=0)  # [vocab]
    prior = dirichlet_prior(pooled, scoring)
    in_class = counts + prior  # c_k(v) + α̃(v)
    in_rest = pooled - counts + prior  # c_¬k(v) + α̃(v)
    scores = log_odds(in_class, in_rest)
    if scoring.score == "z":
        scores = z_score(scores, in_class, in_rest)
    return np.where(pooled > 0, scores, 0).astype(np.float32)


# §3.3, denoising-time steering


def steering_bias(scores: Tensor, strength: float, clip: float) -> Tensor:
    """Return b = λ · clip(s, −τ, τ) [vocab]. It is computed once, and used at every step."""
    return strength * scores.clamp(-clip, clip)


def apply_bias(logits: Tensor, bias: Tensor) -> Tensor:
    """Return z̃ = z + b [positions, vocab]. The paper's bias is [vocab], and so is the same at every position."""
    return logits + bias
