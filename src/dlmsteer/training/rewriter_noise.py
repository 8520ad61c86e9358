"""The two ways in which a rewriter's answers are masked for training.

`scattered` is the usual forward process of masked diffusion. It teaches the model to unmask in any order.
`left_to_right` puts every noise level of one order into a single pass, as block diffusion's training does (Arriola et
al. 2025). Each token of the answer is then predicted from all that precedes it, so a pair teaches far more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmsteer.models.families.rewriter import Rewriter, canvas_length

_PREFIX_SHARE = 0.35  # of scattered answers, which instead have a clean beginning and only masks after it
_MASK_RATES = (0.25, 0.95)
_DECAY, _LEAST_WEIGHT = 0.7, 0.02  # of a mask's loss, for each further mask between it and the text on its left
_PADDING_WEIGHT = 0.2  # of the loss at the end tokens that fill the canvas after the answer
_CANVAS_JITTER = 3  # tokens by which a canvas's length varies at random


class Encoded(NamedTuple):
    prompt: list[int]
    answer: list[int]  # with one end token

    @property
    def length(self) -> int:
        """The tokens of the prompt and of its canvas: the masks that the sampler would give it for an answer."""
        return len(self.prompt) + canvas_length(len(self.prompt))

    def padded(self, length: int) -> list[int]:
        """Return the prompt and the answer, whose end token is repeated up to this length."""
        return (self.prompt + self.answer + self.answer[-1:] * length)[:length]


class Noised(NamedTuple):
    """One sequence for the model. Each tensor is [tokens], but for `attends`. A batch has one more dimension."""

    tokens: Tensor
    positions: Tensor
    targets: Tensor
    weights: Tensor  # of each token's loss. It is 0 where nothing is predicted
    attends: Tensor  # [queries, keys]


def scattered(pairs: Sequence[Encoded], rewriter: Rewriter) -> Noised:
    """Mask each canvas at random. All get one length, the mean or what the longest needs, so that none is padded."""
    mean_length = sum(pair.length for pair in pairs) // len(pairs)
    length = max(mean_length, *(len(pair.prompt + pair.answer) for pair in pairs))
    return _batch([_mask_canvas(pair, length, _random_masks(pair, length), rewriter) for pair in pairs])


def left_to_right(pairs: Sequence[Encoded], rewriter: Rewriter) -> Noised:
    """Lay out all steps of each answer's left-to-right order as one sequence."""
    return _batch([_every_step(pair, rewriter) for pair in pairs])


def _random_masks(pair: Encoded, length: int) -> Tensor:
    """Say which positions of the canvas are masked. One token of the answer always is."""
    offsets = torch.arange(length - len(pair.prompt))
    chosen = torch.randint(len(pair.answer), ())
    if torch.rand(()) < _PREFIX_SHARE:
        return offsets >= chosen
    rate = torch.empty(()).uniform_(*_MASK_RATES)
    return (torch.rand(len(offsets)) < rate) | (offsets == chosen)


def _mask_canvas(pair: Encoded, length: int, canvas_masks: Tensor, rewriter: Rewriter) -> Noised:
    """Mask the canvas where `canvas_masks` is True, and weight each mask's loss.

    As in Dream, the masks that follow text closely weigh most. Those far from it can only be guessed.
    """
    _, closing = rewriter.frame(chat=True)
    targets = torch.tensor(pair.padded(length) + closing)
    positions = torch.arange(len(targets))
    masked = torch.zeros(len(targets), dtype=torch.bool)
    masked[len(pair.prompt) : length] = canvas_masks

    nearest_text = positions.masked_fill(masked, 0).cummax(dim=0).values
    weights = masked * (_DECAY ** (positions - nearest_text - 1)).clamp(min=_LEAST_WEIGHT)
    weights[len(pair.prompt + pair.answer) :] *= _PADDING_WEIGHT
    attends = torch.ones(len(targets), len(targets), dtype=torch.bool)
    return Noised(targets.masked_fill(masked, rewriter.mask_id), positions, targets, weights, attends)


def _every_step(pair: Encoded, rewriter: Rewriter) -> Noised:
    """Lay out the sampler's first pass, and then the two tokens that each later step computes under a KV cache.

    Those are the token that was just committed, and the mask after it. Both attend to the prompt, to the tokens that
    were committed before, and to the first pass's masks on their right. Nothing in the first pass attends to them.
    """
    jitter = int(torch.randint(-_CANVAS_JITTER, _CANVAS_JITTER + 1, ()))
    length = max(pair.length + jitter, len(pair.prompt + pair.answer))
    first = _mask_canvas(pair, length, torch.ones(length - len(pair.prompt), dtype=torch.bool), rewriter)

    answer = torch.tensor(pair.answer)
    steps = len(answer) - 1
    committed_at = len(pair.prompt) + torch.arange(steps)
    tokens = torch.cat([first.tokens, answer[:-1], torch.full((steps,), rewriter.mask_id)])
    positions = torch.cat([first.positions, committed_at, committed_at + 1])
    targets = torch.cat([first.targets, answer[:-1], answer[1:]])
    first_weights = first.weights.masked_fill(first.weights <= _LEAST_WEIGHT, 0)  # far masks teach too little
    weights = torch.cat([first_weights, torch.zeros(steps), torch.ones(steps)])

    index = torch.arange(len(tokens))
    in_first_pass = index < len(first.tokens)
    is_committed = ~in_first_pass & (index < len(first.tokens) + steps)
    is_prompt = index < len(pair.prompt)
    key_is_left = positions[None, :] < positions[:, None]
    key_is_right = positions[None, :] > positions[:, None]
    later_steps = is_prompt | (is_committed & key_is_left) | (in_first_pass & key_is_right) | (index == index[:, None])
    attends = torch.where(in_first_pass[:, None], in_first_pass, later_steps)
    return Noised(tokens, positions, targets, weights, attends)


def _batch(sequences: Sequence[Noised]) -> Noised:
    """Pad the sequences into a batch. Padding has no weight, and attends only to itself."""
    length = max(len(sequence.tokens) for sequence in sequences)
    attends = torch.eye(length, dtype=torch.bool).repeat(len(sequences), 1, 1)
    for row, sequence in enumerate(sequences):
        size = len(sequence.tokens)
        attends[row, :size, :size] = sequence.attends
    *fields, _ = zip(*sequences, strict=True)
    tokens, positions, targets, weights = (pad_sequence(list(field), batch_first=True) for field in fields)
    return Noised(tokens, positions, targets, weights, attends)
