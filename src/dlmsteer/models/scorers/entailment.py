"""Whether one text follows from another, by an entailment model."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from dlmsteer.cancelling import stop_if_cancelled
from dlmsteer.errors import InputError
from dlmsteer.models.classifier import Classifier
from dlmsteer.names import fold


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
