"""Checking drawn tokens against a row's vetoes, and drawing again where one is refused."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.engine.row import NAN_ERROR, Draw, Row, Step
from dlmsteer.engine.sampling import draw, log_probs
from dlmsteer.kernels.tensors import download
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import TokenContext

NO_TOKEN_ERROR = "The bans leave no token to write. Ban fewer words."
_PATIENCE = 64  # refusals after which it pays to ask whether any token at all is allowed


class Place(NamedTuple):
    """What a draw came from. The logits are [vocab], on the device."""

    steered: Tensor
    unsteered: Tensor
    key: Tensor


def vetted(row: Row, draws: Sequence[Draw], place_of: Callable[[int], Place], config: Config) -> Step:
    """Return the step that writes `draws`. They are checked one by one, so that each is seen beside the earlier."""
    if any(math.isnan(each.steered) for each in draws):
        return Step(error=NAN_ERROR)
    text, accepted = row.tokens.copy(), []
    for each in draws:
        text[each.position] = None
    for number, each in enumerate(draws):
        before, after = text[: each.position], text[each.position + 1 :]
        context = TokenContext(before, after, row.ordinals[each.position], math.exp(each.unsteered))
        kept = each if row.allows(each.token, context) else _resample(row, each, place_of(number), context, config)
        if kept is None:
            return Step(error=NO_TOKEN_ERROR)
        text[kept.position] = kept.token
        accepted.append(kept)
    return Step(accepted)


def _resample(row: Row, refused: Draw, place: Place, context: TokenContext, config: Config) -> Draw | None:
    """Draw with the same noise, and without the tokens refused so far, until one is allowed or none is left."""
    probabilities = place.unsteered.softmax(dim=0).cpu()

    def allows(token: int) -> bool:
        return row.allows(token, context._replace(probability=float(probabilities[token])))

    steered, unsteered, token = place.steered[None].clone(), place.unsteered[None].clone(), refused.token
    for refusals in count(1):
        steered[0, token] = unsteered[0, token] = -torch.inf  # in both, so that they differ by the bias alone
        if refusals == _PATIENCE and not any(map(allows, steered[0].isfinite().nonzero()[:, 0].tolist())):
            break
        drawn = draw(steered, config, place.key[None])
        [token], [with_bias], [without] = download(drawn, log_probs(steered, drawn), log_probs(unsteered, drawn))
        if math.isnan(with_bias):  # every logit is -inf
            break
        if allows(token):
            return Draw(refused.position, token, with_bias, without)
    return None
