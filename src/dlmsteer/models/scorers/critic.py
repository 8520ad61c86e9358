"""How well texts read to a small causal model. Search asks about texts that differ only in a few tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from statistics import fmean

import torch

from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.queries import Query

_CONTEXT = 160  # tokens of the shared opening that are read
_AHEAD = 40  # tokens that are read from the first difference on
_EXPECTED = -0.7  # a log-probability above this earns no more, or loops and stock phrases would win
_REQUEST_CHARACTERS = 1000


@dataclass(frozen=True)
class Critic:
    """A critic that chats reads each text as its own answer to the `request`, so it expects the style asked for."""

    backbone: Backbone
    request: str

    def __call__(self, texts: Sequence[str]) -> list[float]:
        """Return each text's log-probability, less that of as many average tokens, so that length does not count."""
        encoded = [self.backbone.vocabulary.encode(text) for text in texts]
        shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*encoded, strict=False)))
        found = self._log_probs(encoded[0][:shared], [tokens[shared : shared + _AHEAD] for tokens in encoded])
        capped = [[min(each, _EXPECTED) for each in own] for own in found]
        usual = fmean([each for own in capped for each in own] or [0])
        return [sum(own) - usual * len(own) for own in capped]

    @cached_property
    def _opening(self) -> list[int]:
        vocabulary = self.backbone.vocabulary
        if vocabulary.has_chat_template:
            return vocabulary.encode_chat(self.request[-_REQUEST_CHARACTERS:], "You write well.")
        return self.backbone.frame(chat=False)[0] or [self.backbone.mask_id]

    @torch.no_grad()
    def _log_probs(self, shared: Sequence[int], endings: Sequence[Sequence[int]]) -> list[list[float]]:
        """Return the log-probability of each token of each ending. The `shared` tokens before them are read once."""
        backbone, before = self.backbone, [*self._opening, *shared[-_CONTEXT:]]
        size = len(before) + max(map(len, endings))
        read = len(before) - 1 if backbone.can_cache and len(endings) > 1 else 0
        if read:
            source = backbone.cache.slot(size)
            backbone.predict([Query(before, [read], range(read), source)])
        queries = []
        for ending in filter(None, endings):
            tokens, slot = [*before, *ending], backbone.cache.slot(size) if read else None
            if slot:
                slot.copy_from(source, read)
            queries.append(Query(tokens, range(len(before), len(tokens)), range(read, len(tokens) - 1), slot))
        if not queries:
            return [[] for _ in endings]
        logits = backbone.predict(queries).log_softmax(dim=1)
        truth = torch.tensor([token for ending in endings for token in ending], device=logits.device)
        found = logits.gather(1, truth[:, None])[:, 0].cpu()
        return [part.tolist() for part in found.split([len(ending) for ending in endings])]
