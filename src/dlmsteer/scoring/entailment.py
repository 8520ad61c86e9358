"""Whether one text follows from another, by an entailment model."""

from collections.abc import Sequence

from dlmsteer.backbones.classifier import Classifier
from dlmsteer.errors import InputError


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
