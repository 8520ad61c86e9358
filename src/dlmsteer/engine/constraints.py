"""Checking sampled tokens against a sequence's constraints, such as bans, and sampling again where one is refused."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.engine.sampling import log_probs, sample_tokens
from dlmsteer.engine.sequence import NAN_ERROR, Sample, SequenceState, Step
from dlmsteer.models.kernels.tensors import download
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import TokenContext

NO_TOKEN_ERROR = "The bans leave no token to write. Ban fewer words."
_PATIENCE = 64  # refusals after which it pays to ask whether any token at all is allowed


class Distribution(NamedTuple):
    """What a token was sampled from. The logits are [vocab], on the device."""

    steered: Tensor
    unsteered: Tensor
    key: Tensor


def enforce_constraints(
    sequence: SequenceState, samples: Sequence[Sample], distribution: Callable[[int], Distribution], config: Config
) -> Step:
    """Return the step that writes the `samples`, with each refused one replaced from the `distribution` of its number.

    They are checked one by one, so that each is seen beside the earlier ones.
    """
    if any(math.isnan(sample.steered) for sample in samples):
        return Step(error=NAN_ERROR)
    text = sequence.tokens.copy()
    for sample in samples:
        text[sample.position] = None
    accepted = []
    for number, sample in enumerate(samples):
        context = TokenContext(
            before=text[: sample.position],
            after=text[sample.position + 1 :],
            written=sequence.ordinals[sample.position],
            probability=math.exp(sample.unsteered),
        )
        kept: Sample | None = sample
        if not sequence.allows(sample.token, context):
            kept = _resample(sequence, sample, distribution(number), context, config)
        if kept is None:
            return Step(error=NO_TOKEN_ERROR)
        text[kept.position] = kept.token
        accepted.append(kept)
    return Step(accepted)


def _resample(
    sequence: SequenceState, refused: Sample, distribution: Distribution, context: TokenContext, config: Config
) -> Sample | None:
    """Sample with the same noise, and without the tokens refused so far, until one is allowed or none is left."""
    probabilities = distribution.unsteered.softmax(dim=0).cpu()

    def allows(token: int) -> bool:
        return sequence.allows(token, context._replace(probability=float(probabilities[token])))

    steered = distribution.steered[None].clone()  # [1, vocab]
    unsteered = distribution.unsteered[None].clone()
    token = refused.token
    for refusals in count(1):
        steered[0, token] = -torch.inf
        unsteered[0, token] = -torch.inf  # so that the two still differ by the bias alone
        if refusals == _PATIENCE:
            remaining = steered[0].isfinite().nonzero()[:, 0].tolist()
            if not any(map(allows, remaining)):
                break
        sampled = sample_tokens(steered, config, distribution.key[None])
        [token], [with_bias], [without] = download(sampled, log_probs(steered, sampled), log_probs(unsteered, sampled))
        if math.isnan(with_bias):  # every logit is -inf
            break
        if allows(token):
            return Sample(refused.position, token, with_bias, without)
    return None
