"""Teaching a rewriter to mark the tokens at fault in a text, beside its pairs.

A verdict on a whole text teaches slowly. So where a faulty text has a mended twin, both go in one batch, and the tokens
in which they differ are labelled too.
"""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from rapidfuzz.distance import Indel
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from dlmsteer.models import marks
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.training.pairs import Pair

_MOST_PAIRS = 200  # of one style. To tell a style is learnt much sooner than to write it
_TOKENS_WEIGHT = 6.0  # of the loss on tokens, against that on texts
_HEAD_SCALE = 4.0  # the head is its parameter times this, so that it learns so much faster than the adapter
_PRIOR = -4.0  # a new topic's mark at every token, which leaves a text of some 50 tokens in doubt


class Judged(NamedTuple):
    reading: str  # from `marks.alone` or `marks.beside`
    passes: Mapping[str, bool]  # by topic
    mended: str = ""  # the same with its faults put right, so that it passes on all of those topics


def from_pairs(pairs: Sequence[Pair]) -> list[Judged]:
    """Label texts with their pair's style. A text after rewriting has it, and one that had to change has not."""
    judged = []
    for style in sorted({pair.style for pair in pairs}):
        of_style = [pair for pair in pairs if pair.style == style]
        for before, after, _ in random.Random(0).sample(of_style, min(len(of_style), _MOST_PAIRS)):
            mended = "" if before == after else marks.alone(after)
            judged.append(Judged(marks.alone(before), {style: before == after}, mended))
    return judged


def faulty_tokens(tokens: Sequence[int], mended: Sequence[int]) -> list[bool]:
    """Say which tokens mending changes. Where it adds some, blame that place, and where else they stand just once."""
    is_faulty = [False] * len(tokens)
    counts = Counter(tokens)
    for change in Indel.opcodes(tokens, mended):
        if change.tag == "delete":
            is_faulty[change.src_start : change.src_end] = [True] * (change.src_end - change.src_start)
        elif change.tag == "insert":
            is_faulty[change.src_start] = True  # a closing token always follows
            for token in mended[change.dest_start : change.dest_end]:
                if counts[token] == 1 and mended.count(token) > 1:  # a word of the source that the rewrite has lost
                    is_faulty[tokens.index(token)] = True
    return is_faulty


class _Encoded(NamedTuple):
    """One sequence. A label is 1 for a fault, 0 for none, and NaN where nothing is known."""

    tokens: Tensor  # [tokens]
    text_labels: Tensor  # [topics]
    token_labels: Tensor  # [tokens, topics]


class MarkingLoss(torch.nn.Module):
    """The loss of one batch of judged texts. Its only parameter is the head."""

    def __init__(self, rewriter: Rewriter, judged: Sequence[Judged], batches: int, known: Mapping[str, Tensor]) -> None:
        """Deal the texts into so many `batches`. A topic starts from its `known` row of a head, if it has one."""
        super().__init__()
        self.topics = sorted({topic for text in judged for topic in text.passes})
        new_row = torch.cat([torch.zeros(rewriter.config.hidden_size), torch.tensor([_PRIOR])])
        self.scaled_head = torch.nn.Parameter(torch.stack([known.get(t, new_row) for t in self.topics]) / _HEAD_SCALE)
        self._rewriter = rewriter
        self._batches = _batches(judged, batches)

    @property
    def head(self) -> Tensor:
        return self.scaled_head * _HEAD_SCALE

    def forward(self, epochs_done: float) -> Tensor:
        """Return the loss of the batch for this point of a run. An epoch passes once through all of them."""
        batch = self._batches[int(epochs_done % 1 * len(self._batches))]
        sequences = [sequence for text in batch for sequence in self._encode(text)]
        device = self.scaled_head.device
        tokens, text_labels, token_labels = (
            pad_sequence(list(field), batch_first=True, padding_value=padding).to(device)
            for field, padding in zip(zip(*sequences, strict=True), (-1, torch.nan, torch.nan), strict=True)
        )
        is_token = tokens >= 0
        trunk = self._rewriter.module.base_model
        states = trunk(input_ids=tokens.clamp(min=0), attention_mask=is_token.long()).last_hidden_state
        with torch.autocast(device.type, enabled=False):
            marked = marks.apply_head(states, self.head).masked_fill(~is_token[..., None], -1e4)
        of_texts = _cross_entropy(-marks.log_odds_of_passing(marked), text_labels)
        return of_texts + _TOKENS_WEIGHT * _cross_entropy(marked, token_labels)

    def _encode(self, text: Judged) -> list[_Encoded]:
        """Return a text's sequence, and that of its mended twin."""
        vocabulary = self._rewriter.vocabulary
        tokens = marks.encode(text.reading, vocabulary)
        fails = torch.tensor([1.0 - text.passes.get(topic, torch.nan) for topic in self.topics])
        if not text.mended:  # nothing says which tokens are at fault, unless none is
            return [
                _Encoded(torch.tensor(tokens), fails, fails.masked_fill(fails == 1, torch.nan).repeat(len(tokens), 1))
            ]
        mended = marks.encode(text.mended, vocabulary)
        is_faulty = torch.tensor(faulty_tokens(tokens, mended))
        faulty = _Encoded(torch.tensor(tokens), fails, is_faulty[:, None] * fails)
        return [faulty, _Encoded(torch.tensor(mended), 0 * fails, (0 * fails).repeat(len(mended), 1))]


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean over the labels that are known, or 0 if none is."""
    is_known = ~labels.isnan()
    total = binary_cross_entropy_with_logits(logits[is_known], labels[is_known], reduction="sum")
    return total / is_known.sum().clamp(min=1)


def _batches(judged: Sequence[Judged], count: int) -> list[list[Judged]]:
    """Deal texts into at most `count` batches, in random order. Each has similar lengths, and an equal cost."""
    rng = random.Random(0)
    ordered = sorted(judged, key=lambda text: max(len(text.reading), len(text.mended)) * rng.uniform(0.95, 1.05))
    costs = list(accumulate(len(text.reading + text.mended) for text in ordered))
    batches: dict[int, list[Judged]] = {}
    for text, cost_so_far in zip(ordered, costs, strict=True):
        batches.setdefault((cost_so_far - 1) * count // costs[-1], []).append(text)
    return rng.sample(list(batches.values()), len(batches))
