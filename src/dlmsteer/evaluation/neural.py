"""Metrics that need a model: perplexity, BERTScore, embedding similarity and entailment."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from dlmsteer.backbones.classifier import Classifier
from dlmsteer.backbones.pretrained import forward_all, load_pretrained
from dlmsteer.errors import InputError

# The layer that BERTScore (Zhang et al. 2020) reads, and the F1 of unrelated texts, by which it is rescaled.
_BERTSCORE = {"roberta-large": (17, 0.83122575), "roberta-base": (10, 0.814463)}
_REMEMBERED_TEXTS = 128


class Perplexity:
    def __init__(self, name: str, device: str | None) -> None:
        self._tokenizer, self._model = load_pretrained(transformers.AutoModelForCausalLM, name, device)

    def __call__(self, contexts: Sequence[str], texts: Sequence[str]) -> list[tuple[float, int]]:
        """Return each text's summed negative log-likelihood given its context, and its number of tokens."""
        tokenizer, window = self._tokenizer, self._tokenizer.model_max_length
        start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
        pieces = []  # each is an owner, its ids, and how many of them at the end are scored
        for owner, (context, text) in enumerate(zip(contexts, texts, strict=True)):
            whole = tokenizer(context + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            given = sum(end <= len(context) for _, end in whole["offset_mapping"])
            ids = whole["input_ids"] if given else [start, *whole["input_ids"]]
            for first in range(max(given, 1), len(ids), window // 2):  # long texts keep half a window of context
                last = min(first + window // 2, len(ids))
                pieces.append((owner, ids[max(0, last - window) : last], last - first))
        totals = [(0.0, 0)] * len(texts)
        for rows, output in forward_all(tokenizer, self._model, {"input_ids": [ids for _, ids, _ in pieces]}):
            for (owner, ids, count), logits in zip((pieces[row] for row in rows), output.logits, strict=True):
                truth = torch.tensor(ids[-count:], device=logits.device)
                loss = cross_entropy(logits[len(ids) - count - 1 : len(ids) - 1].float(), truth, reduction="sum")
                totals[owner] = totals[owner][0] + loss.item(), totals[owner][1] + count
        return totals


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
        self._unit_states = lru_cache(_REMEMBERED_TEXTS)(lambda text: normalize(self._states([text], self._layer)[0]))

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


class MutualEntailment:
    """1 where an entailment model finds that the source and the text each follow from the other, or they are equal."""

    def __init__(self, name: str, device: str | None) -> None:
        self._classifier = Classifier(name, device)
        if self._classifier.entailment is None:
            raise InputError(f"{name} has no 'entailment' label. Choose an NLI model such as facebook/bart-large-mnli.")
        self._entailment = self._classifier.entailment

    def __call__(self, sources: Sequence[str], texts: Sequence[str]) -> list[float]:
        pairs = list(zip(sources, texts, strict=True))
        asked = [both for source, text in pairs if source != text for both in [(source, text), (text, source)]]
        verdicts = self._classifier.pair_logits(*zip(*asked, strict=True)).argmax(dim=1).tolist() if asked else []
        denied = {pair for pair, label in zip(asked, verdicts, strict=True) if label != self._entailment}
        return [float(not denied & {pair, pair[::-1]}) for pair in pairs]
