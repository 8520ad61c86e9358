"""What a scorer is."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, SupportsFloat

import numpy as np
import regex
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from dlmsteer.errors import InputError, stop_if_cancelled
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.pretrained import Classifier, forward_all, load_pretrained
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import fold
from dlmsteer.text.words import NEGATION, WORD, is_grammar

# It gives each text a number, in nats, where higher is better. Only the texts of one call are compared.
Scorer = Callable[[list[str]], Sequence[SupportsFloat]]


def total(scorers: Sequence[Scorer], texts: Sequence[str]) -> list[float]:
    """Add up the scorers. Each reads a text once, however often it comes."""
    sums = dict.fromkeys(texts, 0.0)
    for scorer in scorers:
        for text, score in zip(sums, _numbers(scorer(list(sums)), len(sums)), strict=True):
            sums[text] += score
    return [sums[text] for text in texts]


def _numbers(scores: Sequence[SupportsFloat], count: int) -> list[float]:
    try:
        numbers = [float(score) for score in scores]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or any(map(math.isnan, numbers)):
        raise InputError(f"A scorer must return a number for each text. For {count} it gave {scores!r:.60}.")
    return numbers


# Scorers that only count words: a table's cues, repetition, and words that must be there.

# In the units of `scores.cues`, where a strong cue such as "terrible" weighs about 7.
_FAINT = 1.0  # under this a word is no cue
_ENOUGH, _ENOUGH_A_WORD = 8.0, 0.1  # what a text should gather: so much, and so much more for each of its words
_WORTH, _GUSHING, _AGAINST = 1.0, 0.25, 1.5  # nats for each unit up to that, past it, and for the other side
_NEGATED_WORDS = 3
_REPEATED_WORD, _REPEATED_TRIPLE, _MISSING_WORD = 1.5, 3.0, 10.0  # nats


@dataclass(frozen=True)
class CueEvidence:
    """Rewards a text's cues up to a cap. A cue counts once, and a negated one counts for the other side."""

    weights: NDArray[np.float64]  # [vocab]
    vocabulary: Vocabulary

    def __call__(self, texts: Sequence[str]) -> list[float]:
        return [self._score(text) for text in texts]

    def _score(self, text: str) -> float:
        cues = {(word, weight) for word, weight in self._weighed(text) if abs(weight) >= _FAINT}
        gained, lost = (sum(max(0, sign * weight) for _, weight in cues) for sign in (1, -1))
        enough = _ENOUGH + _ENOUGH_A_WORD * len(WORD.findall(text))
        return _WORTH * min(gained, enough) - _GUSHING * max(0, gained - enough) - _AGAINST * lost

    def _weighed(self, text: str) -> Iterator[tuple[str, float]]:
        for clause in re.split(r"[.,;:!?]|\bbut\b", text):
            words, negated = WORD.findall(clause), 0
            for word, tokens in zip(words, self.vocabulary.encode_all([f" {word}" for word in words]), strict=True):
                if NEGATION.fullmatch(word):
                    negated = _NEGATED_WORDS
                    continue
                weight = 0.0 if is_grammar(word) else float(self.weights[tokens].sum()) / len(tokens)
                yield word.lower(), -weight if negated else weight
                negated = max(0, negated - 1)


def variety(texts: Sequence[str]) -> list[float]:
    """Charge for saying a word or a phrase again, which is what a language model finds likeliest of all."""

    def cost(text: str) -> float:
        words = WORD.findall(text.lower())
        content = Counter(word for word in words if not is_grammar(word))
        triples = Counter(zip(words, words[1:], words[2:], strict=False))
        return _REPEATED_WORD * (content.total() - len(content)) + _REPEATED_TRIPLE * (triples.total() - len(triples))

    return [-cost(text) for text in texts]


@dataclass(frozen=True)
class WantedWords:
    patterns: Sequence[regex.Pattern[str]]
    start: int  # the characters before this are the prompt's

    def __call__(self, texts: Sequence[str]) -> list[float]:
        return [-_MISSING_WORD * sum(not each.search(text, self.start) for each in self.patterns) for text in texts]


# How well texts read to a small causal model. Search asks about texts that differ only in a few tokens.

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


# Whether one text follows from another, by an entailment model.


class Relation(NamedTuple):
    """The probabilities that a premise entails and contradicts a hypothesis."""

    entails: float
    contradicts: float
    is_entailment: bool  # whether that is the likeliest label


class Entailment:
    def __init__(self, name: str, device: str | None) -> None:
        self._classifier, self._lock = Classifier(name, device), threading.Lock()
        self.digest = self._classifier.digest
        if self._classifier.entailment is None:
            raise InputError(f"{name} has no 'entailment' label. Choose an NLI model such as facebook/bart-large-mnli.")
        self._entailment, labels = self._classifier.entailment, self._classifier.labels
        others = [number for number in range(len(labels)) if number != self._entailment]
        self._contradiction = next(
            (number for number in others if fold(labels[number]).startswith("contra")), others[0]
        )

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[Relation]:
        """Each pair is a premise and a hypothesis."""
        if not pairs:
            return []
        stop_if_cancelled()
        with self._lock:  # the tokenizer changes its own settings as it truncates
            chances = self._classifier.pair_logits(*zip(*pairs, strict=True)).softmax(dim=1).tolist()
        return [
            Relation(row[self._entailment], row[self._contradiction], row[self._entailment] == max(row))
            for row in chances
        ]


class MutualEntailment:
    """1 where an entailment model finds that the source and the text each follow from the other, or they are equal."""

    def __init__(self, name: str, device: str | None) -> None:
        self._relations = Entailment(name, device)

    def __call__(self, sources: Sequence[str], texts: Sequence[str]) -> list[float]:
        pairs = list(zip(sources, texts, strict=True))
        asked = [both for source, text in pairs if source != text for both in [(source, text), (text, source)]]
        denied = {pair for pair, found in zip(asked, self._relations(asked), strict=True) if not found.is_entailment}
        return [float(not denied & {pair, pair[::-1]}) for pair in pairs]


# How likely a causal language model finds a text.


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


# How close a text is to its source, by an encoder's states.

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
