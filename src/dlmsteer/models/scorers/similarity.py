"""How close a text is to its source, by an encoder's states."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize

from dlmsteer.models.pretrained import forward_all, load_pretrained

# The layer that BERTScore (Zhang et al. 2020) reads, and the F1 of unrelated texts, by which it is rescaled.
_BERTSCORE = {"roberta-large": (17, 0.83122575), "roberta-base": (10, 0.814463)}
_CACHED_TEXTS = 128


class _Encoder:
    def __init__(self, name: str, device: str | None) -> None:
        self._tokenizer, self._model = load_pretrained(transformers.AutoModel, name, device)

    def _states(self, texts: Sequence[str], layer: int = -1) -> list[Tensor]:
        """Return each text's token states. A text past the model's window is cut there."""
        encoded = self._tokenizer(list(texts), truncation=True)
        states = {}
        for rows, output in forward_all(self._tokenizer, self._model, encoded, output_hidden_states=True):
            for row, hidden in zip(rows, output.hidden_states[layer], strict=True):
                states[row] = hidden[: len(encoded["input_ids"][row])].float().cpu()
        return [states[row] for row in range(len(texts))]


class BertScore(_Encoder):
    """F1 of greedy token matching. The RoBERTa models are rescaled, so that unrelated texts score about 0."""

    def __init__(self, name: str, device: str | None) -> None:
        super().__init__(name, device)
        self._layer, self._baseline = _BERTSCORE.get(name.removeprefix("FacebookAI/"), (-1, 0.0))
        # A source is often long, and comes back for every target and method.
        self._unit_states = lru_cache(_CACHED_TEXTS)(lambda text: normalize(self._states([text], self._layer)[0]))

    def __call__(self, sources: Sequence[str], texts: Sequence[str]) -> list[float]:
        scores = []
        for source, text in zip(sources, texts, strict=True):
            first, second = self._unit_states(source.strip()), normalize(self._states([text.strip()], self._layer)[0])
            likeness = first @ second.T
            # The framing tokens may be matched, but are not scored. An empty text has nothing else, and scores 0.
            recall, precision = likeness.amax(dim=1)[1:-1].mean(), likeness.amax(dim=0)[1:-1].mean()
            scores.append((2 * recall * precision / (recall + precision)).nan_to_num(0).item())
        return [(score - self._baseline) / (1 - self._baseline) for score in scores]


class Similarity(_Encoder):
    """The cosine of mean-pooled embeddings, as sentence-transformers models are trained for."""

    def __call__(self, sources: Sequence[str], texts: Sequence[str]) -> list[float]:
        first, second = (torch.stack([s.mean(dim=0) for s in self._states(side)]) for side in (sources, texts))
        return torch.cosine_similarity(first, second).tolist()
