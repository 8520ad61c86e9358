"""Fit the head's rows for single words and amounts again, on the finished editor: python -m recipes.editor.refit FOLDER

Those topics fill only a few batches of a round, so they drift while the adapter learns the others.
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from dlmsteer.models import marks
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.models.loading import load_rewriter_base
from dlmsteer.training.marking import Judged
from recipes.editor import train

TOPICS = ("name", "differs")
WEIGHT_DECAY = 1e-3


def judged_insults() -> list[Judged]:
    """Label as no name each word in lower case that only the sources of the non-toxic pairs have."""
    pairs = [pair for number in (2, 3, 5, 6) for pair in train.new_pairs(number)]
    clean = set(re.findall(r"\w+", " ".join(pair.after for pair in pairs).lower()))
    rude = set(re.findall(r"\b[a-z]{3,}\b", " ".join(pair.before for pair in pairs if pair.style == "non-toxic")))
    return [train.styled("name", word.title(), False) for word in sorted(rude - clean)]


@torch.no_grad()
def hidden_states(rewriter: Rewriter, judged: Sequence[Judged], topic: str) -> list[tuple[Tensor, Tensor]]:
    """Return the states [texts, tokens, hidden] and the labels [texts] of the texts of each length."""
    by_length: dict[int, dict[tuple[int, ...], bool]] = {}
    for text in judged:
        if topic in text.passes:
            tokens = tuple(marks.encode(text.reading, rewriter.vocabulary))
            by_length.setdefault(len(tokens), {})[tokens] = text.passes[topic]
    trunk = rewriter.module.base_model
    return [
        (trunk(input_ids=torch.tensor([*group])).last_hidden_state.float(), torch.tensor([*group.values()]).float())
        for group in by_length.values()
    ]


def fitted_row(groups: Sequence[tuple[Tensor, Tensor]], start: Tensor) -> Tensor:
    row = start.clone().requires_grad_()
    labels = torch.cat([passes for _, passes in groups])
    optimiser = torch.optim.LBFGS([row], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        log_odds = torch.cat([marks.log_odds_of_passing(marks.apply_head(states, row[None])) for states, _ in groups])
        total = binary_cross_entropy_with_logits(log_odds[:, 0], labels) + WEIGHT_DECAY * row[:-1].square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return (row.detach() + start) / 2  # the fit alone is too sure that a word such as "Bill" is no name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the adapter, which is changed in place")
    folder = parser.parse_args().folder
    rewriter, adapter = load_rewriter_base(str(folder), torch.device("cpu"))
    adapter.merge_into(rewriter.module)
    judged = [*train.judged_names(), *judged_insults(), *train.judged_texts(2), *train.judged_texts(5)]
    rows = {topic: fitted_row(hidden_states(rewriter, judged, topic), adapter.head[topic]) for topic in TOPICS}
    replace(adapter, head={**adapter.head, **rows}).save_pretrained(folder)


if __name__ == "__main__":
    main()
