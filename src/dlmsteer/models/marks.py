"""How a rewriter judges a text: it marks the tokens that are at fault, for all of its topics in one forward pass.

A topic is a style, or one of the `COMPARISONS`. A linear head gives each token its log-odds of being at fault on each.
A text is as doubtful as its tokens together, so one wrong word can fail it.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from dlmsteer.models.vocabulary import Vocabulary

# Of a rewrite: is it well formed, does it keep every claim of its source, and does it add none?
COMPARISONS = ("fluent", "complete", "faithful")


def alone(text: str) -> str:
    """Return what is read to judge a text's style."""
    return " " + " ".join(text.split())


def beside(source: str, text: str, reverses: bool) -> str:
    """Return what is read to compare a rewrite with its source. It begins as the prompt for a draft does."""
    return f"{alone(source)}\n{'Opposite' if reverses else 'Paraphrase'}:{alone(text)}\n"


def encode(reading: str, vocabulary: Vocabulary) -> list[int]:
    opening, closing = vocabulary.frame
    return opening + vocabulary.encode(reading) + closing


def log_odds_of_passing(marks: Tensor) -> Tensor:
    """Pool the tokens' marks [..., tokens, topics] into the text's [..., topics]. The odds of a fault add up."""
    return -marks.logsumexp(dim=-2)


def apply_head(states: Tensor, head: Tensor) -> Tensor:
    """Return the marks of hidden `states` [..., hidden]. The `head` is [topics, hidden + 1], with the bias last."""
    head = head.to(states.device)
    return linear(states.float(), head[:, :-1], head[:, -1])


class Marking(torch.nn.Module):
    """Takes a masked LM's place. Its logits are the marks [..., topics], and not those of the vocabulary."""

    def __init__(self, trunk: Any, head: Tensor) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head

    def forward(self, **inputs: Any) -> SimpleNamespace:
        return SimpleNamespace(logits=apply_head(self.trunk(**inputs).last_hidden_state, self.head))
