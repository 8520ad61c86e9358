"""Asking a masked model about one position of many short texts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.tasks.running import Runner
from dlmsteer.tensors import padded


class Probe(NamedTuple):
    """The tokens on either side of one mask."""

    before: Sequence[int]
    after: Sequence[int]


def ask(probes: Sequence[Probe], runner: Runner) -> Iterator[tuple[int, Tensor]]:
    """Yield each probe's number with its log-probabilities [vocab], on the host and in no fixed order."""
    backbone = runner.backbone
    opening, closing = backbone.frame(chat=False)
    texts = [[*opening, *before, backbone.mask_id, *after, *closing] for before, after in probes]
    for numbers in runner.batches(range(len(texts)), lambda number: len(texts[number])):
        inputs = padded([texts[number] for number in numbers], -1).to(backbone.device)
        columns = inputs.new_tensor([len(opening) + len(probes[number].before) for number in numbers])
        with torch.no_grad():
            logits = backbone.logits(inputs.clamp(min=0), inputs >= 0, torch.arange(len(numbers)).to(columns), columns)
        yield from zip(numbers, logits.log_softmax(dim=1).cpu(), strict=True)
