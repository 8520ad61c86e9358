"""Ranking positions by confidence, sampling tokens, and the schedules that say how many to commit in each step.

Random numbers are a pure function of a sequence's seed, a position and a token. With no generator state, its samples
cannot depend on the rest of its batch or on what ran before.
"""

import hashlib
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.engine.jobs import LogProbs
from dlmsteer.models.kernels.tensors import upload

# The constants of SplitMix64 (Steele, Lea and Flood 2014), as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
_GROUP_SIZE = 256  # token ids that share one random number in the first stage of sampling
_LAST_TIME = 0.001  # time runs from 1 down to here, and not to 0, as in Dream's sampler
NOISING = -2  # the counter of the keys that noise a token again. Sampling's counters are the tokens' ids, and -1


def sequence_key(seed: Sequence[int]) -> Tensor:
    """Hash a seed into a 64-bit random key."""
    digest = hashlib.blake2b(" ".join(map(str, seed)).encode(), digest_size=8).digest()
    return torch.tensor(int.from_bytes(digest, signed=True))


def derive_keys(keys: Tensor, counters: Tensor | int) -> Tensor:
    """Return an independent random key for each pair of key and counter, which broadcast. `~keys` is one more set."""
    mixed = keys + (torch.as_tensor(counters) + 1) * _GAMMA
    mixed = (mixed ^ _logical_shift(mixed, 30)) * _FIRST_MULTIPLIER
    mixed = (mixed ^ _logical_shift(mixed, 27)) * _SECOND_MULTIPLIER
    return mixed ^ _logical_shift(mixed, 31)


def uniform(keys: Tensor) -> Tensor:
    """Map keys to float32 in (0, 1), with full precision near 0."""
    return (_logical_shift(keys, 1).float() * 2.0**-63).clamp(2.0**-63, 1 - 2.0**-24)


def _logical_shift(values: Tensor, bits: int) -> Tensor:
    """Shift right and fill with zeros, since torch's `>>` keeps the sign."""
    return (values >> bits) & (2 ** (64 - bits) - 1)


def confidence_of(logits: Tensor, order: str, keys: Tensor) -> Tensor:
    """Return each position's confidence, from the untempered `logits` [positions, vocab]. It is NaN if they are."""
    if order == "random":
        return torch.where(logits.amax(dim=1).isfinite(), uniform(keys), torch.nan)
    probabilities = logits.softmax(dim=1)
    if order == "margin":
        best = probabilities.topk(2).values
        return best[:, 0] - best[:, 1]
    if order == "entropy":
        return -torch.special.entr(probabilities).sum(dim=1)
    return probabilities.amax(dim=1)  # γ of DLM-SWAI §3.3


def top_k_per_sequence(confidence: Tensor, lengths: Sequence[int], k: Sequence[int]) -> Tensor:
    """Return the indexes of the k most confident positions of each sequence, rising.

    `confidence` [positions] holds sequences of these `lengths` end to end. Ties go to the left, and NaN comes first.
    The index tensors are built on the host, so that nothing waits for the device.
    """
    sizes = torch.tensor(lengths)
    ranks = torch.arange(max(lengths))
    starts = upload(sizes.cumsum(dim=0) - sizes, confidence.device)
    is_position = ranks < sizes[:, None]  # [sequences, longest]
    is_taken = is_position & (ranks < torch.tensor(k)[:, None])
    table = confidence.new_full(is_position.shape, -torch.inf)
    table.index_put_(tuple(upload(is_position.nonzero().T, confidence.device)), confidence)
    order = table.argsort(dim=1, descending=True, stable=True)
    sequence, rank = upload(is_taken.nonzero().T, confidence.device)
    return (starts[sequence] + order[sequence, rank]).sort().values


def sample_tokens(logits: Tensor, config: Config, keys: Tensor) -> Tensor:
    """Sample a token at each position of `logits` [positions, vocab], with that position's random key.

    It uses the Gumbel-max trick. Unlike a walk along the cumulative sum, that lets rounding errors change the
    result only in a near tie.
    """
    if config.temperature == 0:
        return logits.argmax(dim=1)
    # On an accelerator a whole sort costs less than waiting to learn whether a sample fell in the nucleus.
    sorts_all = config.top_p < 1 and not logits.is_cpu
    if not (config.top_k or sorts_all):
        return _nucleus(_tempered(logits, config.temperature), keys, config.top_p)
    count = config.top_k or logits.shape[1]
    best, tokens = logits.topk(min(count, logits.shape[1]))
    probs = _tempered(best, config.temperature)
    if config.top_p < 1:
        probs = probs.masked_fill(probs.cumsum(dim=1) - probs > config.top_p, 0)
    return _gumbel_max(probs, tokens, keys)


def log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return the log-probability of each position's token."""
    return logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]


def top_log_probs(logits: Tensor, token: int, top: int) -> LogProbs:
    """Read a token's log-probability from `logits` [vocab], and those of the `top` likeliest that can be sampled."""
    values = logits.log_softmax(dim=0)
    best, tokens = values.topk(min(top, len(values)))
    pairs = zip(tokens.tolist(), best.tolist(), strict=True)
    return LogProbs(token, float(values[token]), tuple(pair for pair in pairs if math.isfinite(pair[1])))


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    """Return softmax(logits / T). The maximum is subtracted first, so that a tiny T cannot overflow."""
    if temperature != 1:
        logits = (logits - logits.amax(dim=1, keepdim=True)).div_(max(temperature, 1e-30))
    return logits.softmax(dim=1)


def _nucleus(probs: Tensor, keys: Tensor, top_p: float) -> Tensor:
    """Sample with top-p and no sort. If the tokens likelier than a sample hold over `top_p`, sample among those."""
    tokens = _gumbel_max_in_groups(probs, keys)
    if top_p < 1:
        likelier = probs.masked_fill_(probs <= probs.gather(1, tokens[:, None]), 0)
        outside = likelier.sum(dim=1) > top_p
        if outside.any():
            tokens[outside] = _nucleus(likelier[outside], derive_keys(keys[outside], -1), top_p)
    return tokens


def _gumbel_max_in_groups(probs: Tensor, keys: Tensor) -> Tensor:
    """Sample a group of ids, and then a token within it. Noise for a whole vocabulary would cost far more."""
    vocab = probs.shape[1]
    whole_groups = vocab // _GROUP_SIZE
    in_groups, rest = probs.split([whole_groups * _GROUP_SIZE, vocab % _GROUP_SIZE], dim=1)
    masses = in_groups.unflatten(1, (whole_groups, _GROUP_SIZE)).sum(dim=2)
    masses = torch.cat([masses, rest.sum(dim=1, keepdim=True)], dim=1)  # [positions, groups]
    groups = _gumbel_max(masses, torch.arange(whole_groups + 1, device=probs.device).expand_as(masses), ~keys)
    tokens = groups[:, None] * _GROUP_SIZE + torch.arange(_GROUP_SIZE, device=probs.device)  # [positions, group]
    within_group = probs.gather(1, tokens.clamp(max=vocab - 1)) * (tokens < vocab)  # the last group is short
    return _gumbel_max(within_group, tokens, keys)


def _gumbel_max(probs: Tensor, tokens: Tensor, keys: Tensor) -> Tensor:
    """Sample one of `tokens` as argmax(p / E), with exponential noise E. Winners have small E, which is precise."""
    noise = -torch.log1p(-uniform(derive_keys(keys[:, None], tokens)))
    return tokens.gather(1, (probs / noise).argmax(dim=1, keepdim=True))[:, 0]


def plan_commits(block_sizes: Sequence[int], steps: int | None) -> list[list[int]]:
    """Return how many tokens each step of each block commits.

    The blocks share the `steps` by size, and each gets at least one. None means one step a token.
    """
    total = sum(block_sizes)
    steps = total if steps is None else steps
    plan = []
    steps_spent = 0
    for number, (size, written) in enumerate(zip(block_sizes, accumulate(block_sizes), strict=True), 1):
        later_blocks = len(block_sizes) - number
        block_steps = max(1, min(steps * written // total, steps - later_blocks) - steps_spent)
        plan.append(_linear_schedule(size, block_steps))
        steps_spent += block_steps
    return plan


def _linear_schedule(masked: int, steps: int) -> list[int]:
    """Return how many of a block's masks each step commits, as time falls evenly. It may need fewer than `steps`.

    Going from time t to s commits max(1, ⌊masks left · (1 − s/t)⌋) of them, and the last step commits the rest.
    """
    commits: list[int] = []
    while masked:
        step = len(commits)
        t = 1 - (1 - _LAST_TIME) * step / steps
        s = 1 - (1 - _LAST_TIME) * (step + 1) / steps
        commits.append(masked if step == steps - 1 else max(1, int(masked * (1 - s / t))))
        masked -= commits[-1]
    return commits


def plan_times(config: Config, steps: int) -> list[float]:
    """Return t/T before each step, and after the last."""
    span = config.time_start - config.time_end
    return [config.time_end + span * (1 - step / steps) ** config.time_power for step in range(steps + 1)]
