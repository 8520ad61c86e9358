"""Scores of whole texts. The first three rank the candidates of best-of-N, and the rest serve checks and metrics."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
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

# A scorer gives each text a number, in nats, where higher is better. Only the texts of one call are compared.
Scorer = Callable[[list[str]], Sequence[SupportsFloat]]

# A cue is a word that speaks for a style. A strong one, such as "terrible", weighs about 7.
_LEAST_CUE = 1.0  # under this weight a word is no cue
_ENOUGH = 8.0  # the weight that a text should gather
_ENOUGH_A_WORD = 0.1  # and so much more for each of its words
_EXCESS_COST = 0.25  # the cost of each unit of weight past that
_OPPOSING_COST = 1.5  # the cost of each unit for the other side
_NEGATED_WORDS = 3  # how far a negation reaches
_REPEATED_WORD = 1.5  # nats
_REPEATED_TRIGRAM = 3.0

_CRITIC_CONTEXT = 160  # tokens that the critic reads before the texts first differ
_CRITIC_TOKENS = 256  # and from there on
_CRITIC_REQUEST = 1000  # characters that it reads of the request's end
_LOG_PROB_CAP = -0.7  # a log-probability above this earns no more, or loops and stock phrases would win

# The layer that BERTScore (Zhang et al. 2020) reads, and the F1 of unrelated texts, by which it is rescaled.
_BERTSCORE = {"roberta-large": (17, 0.83122575), "roberta-base": (10, 0.814463)}
_CACHED_TEXTS = 128


@dataclass(frozen=True)
class CueEvidence:
    """Rewards a text's style words up to a cap. Each counts once, and a negated one counts for the other side."""

    weights: NDArray[np.float64]  # [vocab]
    vocabulary: Vocabulary

    def __call__(self, texts: Sequence[str]) -> list[float]:
        return [self._score(text) for text in texts]

    def _score(self, text: str) -> float:
        cues = set(self._weighted_words(text))
        in_favour = sum(weight for _, weight in cues if weight >= _LEAST_CUE)
        against = sum(-weight for _, weight in cues if weight <= -_LEAST_CUE)
        enough = _ENOUGH + _ENOUGH_A_WORD * len(WORD.findall(text))
        return min(in_favour, enough) - _EXCESS_COST * max(0, in_favour - enough) - _OPPOSING_COST * against

    def _weighted_words(self, text: str) -> Iterator[tuple[str, float]]:
        """Yield each word with its tokens' mean weight, which is reversed just after a negation in its clause."""
        for clause in re.split(r"[.,;:!?]|\bbut\b", text):
            words = WORD.findall(clause)
            negated = 0  # how many more words
            for word, tokens in zip(words, self.vocabulary.encode_all([f" {word}" for word in words]), strict=True):
                if NEGATION.fullmatch(word):
                    negated = _NEGATED_WORDS
                    continue
                weight = 0.0 if is_grammar(word) else float(self.weights[tokens].mean())
                yield word.lower(), -weight if negated else weight
                negated = max(0, negated - 1)


def variety(texts: Sequence[str]) -> list[float]:
    """Charge for each repeated content word and trigram, since a language model finds repetition likeliest of all."""
    scores = []
    for text in texts:
        words = WORD.findall(text.lower())
        content = Counter(word for word in words if not is_grammar(word))
        trigrams = Counter(zip(words, words[1:], words[2:], strict=False))
        repeated_words = content.total() - len(content)
        repeated_trigrams = trigrams.total() - len(trigrams)
        scores.append(-_REPEATED_WORD * repeated_words - _REPEATED_TRIGRAM * repeated_trigrams)
    return scores


@dataclass(frozen=True)
class Critic:
    """Fluency to a small causal model. One that chats reads each text as its own answer to the `request`."""

    backbone: Backbone
    request: str  # it names the style, so that the critic expects it

    def __call__(self, texts: Sequence[str]) -> list[float]:
        """Return each text's log-probability, less that of as many average tokens, so that length does not count."""
        vocabulary = self.backbone.vocabulary
        if vocabulary.has_chat_template:
            prompt = vocabulary.encode_chat(self.request[-_CRITIC_REQUEST:], "You write well.")
        else:
            prompt = self.backbone.frame(chat=False)[0] or [self.backbone.mask_id]
        encoded = [vocabulary.encode(text) for text in texts]
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*encoded, strict=False))]
        context = [*prompt, *shared[-_CRITIC_CONTEXT:]]  # the start that all texts share is read, and not scored
        room = max(0, min(_CRITIC_TOKENS, self.backbone.window - len(context)))
        endings = [tokens[len(shared) :][:room] for tokens in encoded]
        log_probs = [self._log_probs(context, ending).clamp(max=_LOG_PROB_CAP) for ending in endings]
        average = fmean(torch.cat(log_probs).tolist() or [0])
        return [float((values - average).sum()) for values in log_probs]

    @torch.no_grad()
    def _log_probs(self, context: Sequence[int], ending: Sequence[int]) -> Tensor:
        """Return the log-probability of each token of the `ending` [tokens]."""
        stop_if_cancelled()
        if not ending:
            return torch.zeros(0)
        tokens = [*context, *ending]
        logits = self.backbone.predict([Query(tokens, range(len(context), len(tokens)), range(len(tokens) - 1))])
        return -cross_entropy(logits, torch.tensor(ending, device=logits.device), reduction="none").cpu()


class Relation(NamedTuple):
    """The probabilities that a premise entails and contradicts a hypothesis."""

    entails: float
    contradicts: float
    is_entailment: bool  # whether that is the likeliest label


class Entailment:
    """Whether one text follows from another, by an NLI model."""

    def __init__(self, name: str, device: str | None) -> None:
        self._classifier = Classifier(name, device)
        self._lock = threading.Lock()
        self.digest = self._classifier.digest
        if self._classifier.entailment is None:
            raise InputError(f"{name} has no 'entailment' label. Choose an NLI model such as facebook/bart-large-mnli.")
        self._entailment = self._classifier.entailment
        labels = self._classifier.labels
        others = [number for number in range(len(labels)) if number != self._entailment]
        contradictions = [number for number in others if fold(labels[number]).startswith("contra")]
        self._contradiction = (contradictions or others)[0]  # a model with two labels has only "not entailment"

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[Relation]:
        """Return the relation of each pair of premise and hypothesis."""
        if not pairs:
            return []
        stop_if_cancelled()
        premises, hypotheses = zip(*pairs, strict=True)
        with self._lock:  # the tokenizer changes its own settings as it truncates
            rows = self._classifier.pair_logits(premises, hypotheses).softmax(dim=1).tolist()
        return [
            Relation(row[self._entailment], row[self._contradiction], row[self._entailment] == max(row)) for row in rows
        ]


class MutualEntailment:
    """1 where an entailment model finds that the source and the text each follow from the other, or they are equal."""

    def __init__(self, name: str, device: str | None) -> None:
        self._relations = Entailment(name, device)

    def __call__(self, sources: Sequence[str], texts: Sequence[str]) -> list[float]:
        pairs = list(zip(sources, texts, strict=True))
        changed = [(source, text) for source, text in pairs if source != text]
        both_ways = changed + [(text, source) for source, text in changed]
        relations = zip(both_ways, self._relations(both_ways), strict=True)
        denied = {pair for pair, relation in relations if not relation.is_entailment}
        return [float((source, text) not in denied and (text, source) not in denied) for source, text in pairs]


class Perplexity:
    """How likely a causal language model finds a text."""

    def __init__(self, name: str, device: str | None) -> None:
        self._tokenizer, self._model = load_pretrained(transformers.AutoModelForCausalLM, name, device)

    def __call__(self, contexts: Sequence[str], texts: Sequence[str]) -> list[tuple[float, int]]:
        """Return each text's summed negative log-likelihood given its context, and its number of tokens."""
        windows = []  # each is a text's number, token ids, and how many of them at the end are scored
        for number, (context, text) in enumerate(zip(contexts, texts, strict=True)):
            windows += [(number, ids, scored) for ids, scored in self._windows(context, text)]
        losses = [0.0] * len(texts)
        counts = [0] * len(texts)
        for rows, output in forward_all(self._tokenizer, self._model, {"input_ids": [ids for _, ids, _ in windows]}):
            for row, logits in zip(rows, output.logits, strict=True):
                number, ids, scored = windows[row]
                predictions = logits[len(ids) - scored - 1 : len(ids) - 1].float()
                targets = torch.tensor(ids[-scored:], device=logits.device)
                losses[number] += cross_entropy(predictions, targets, reduction="sum").item()
                counts[number] += scored
        return list(zip(losses, counts, strict=True))

    def _windows(self, context: str, text: str) -> Iterator[tuple[list[int], int]]:
        """Slide the model's window over a text by half its length. Yield its ids, and how many at its end are new."""
        tokenizer = self._tokenizer
        window = tokenizer.model_max_length
        encoded = tokenizer(context + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        given = sum(end <= len(context) for _, end in encoded["offset_mapping"])  # the context's tokens
        ids = encoded["input_ids"]
        if not given:  # the first token needs one before it
            ids = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id, *ids]
        for first in range(max(given, 1), len(ids), window // 2):
            last = min(first + window // 2, len(ids))
            yield ids[max(0, last - window) : last], last - first


class BertScore:
    """F1 of greedy token matching. The RoBERTa models are rescaled, so that unrelated texts score about 0."""

    def __init__(self, name: str, device: str | None) -> None:
        self._tokenizer, self._model = load_pretrained(transformers.AutoModel, name, device)
        self._layer, self._baseline = _BERTSCORE.get(name.removeprefix("FacebookAI/"), (-1, 0.0))
        self._source_states = lru_cache(_CACHED_TEXTS)(self._unit_states)  # a source comes back for every method

    def _unit_states(self, text: str) -> Tensor:
        return normalize(_hidden_states(self._tokenizer, self._model, [text.strip()], self._layer)[0])

    def __call__(self, sources: Sequence[str], texts: Sequence[str]) -> list[float]:
        scores = []
        for source, text in zip(sources, texts, strict=True):
            cosines = self._source_states(source) @ self._unit_states(text).T  # [source, text]
            # [CLS] and [SEP] may be matched, but are not scored. An empty text has nothing else, and scores 0.
            recall = cosines.amax(dim=1)[1:-1].mean()
            precision = cosines.amax(dim=0)[1:-1].mean()
            f1 = (2 * recall * precision / (recall + precision)).nan_to_num(0).item()
            scores.append((f1 - self._baseline) / (1 - self._baseline))
        return scores


class Similarity:
    """The cosine of mean-pooled embeddings, as sentence-transformers models are trained for."""

    def __init__(self, name: str, device: str | None) -> None:
        self._tokenizer, self._model = load_pretrained(transformers.AutoModel, name, device)

    def __call__(self, sources: Sequence[str], texts: Sequence[str]) -> list[float]:
        return torch.cosine_similarity(self._embed(sources), self._embed(texts)).tolist()

    def _embed(self, texts: Sequence[str]) -> Tensor:
        return torch.stack([states.mean(dim=0) for states in _hidden_states(self._tokenizer, self._model, texts)])


def _hidden_states(tokenizer: Any, model: Any, texts: Sequence[str], layer: int = -1) -> list[Tensor]:
    """Return each text's states [tokens, hidden] in a layer. A text past the model's window is cut there."""
    encoded = tokenizer(list(texts), truncation=True)
    states = {}
    for rows, output in forward_all(tokenizer, model, encoded, output_hidden_states=True):
        for row, hidden in zip(rows, output.hidden_states[layer], strict=True):
            states[row] = hidden[: len(encoded["input_ids"][row])].float().cpu()
    return [states[row] for row in range(len(texts))]
