"""Sequences that ask the model about some positions, and write nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dlmsteer.engine.sequence import Schedulable, Step, Stepper
from dlmsteer.engine.updates import Update
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import SharedPrefix
from dlmsteer.models.kernels.queries import Query


class Probe(NamedTuple):
    """The tokens on either side of one mask. None is another mask."""

    before: Sequence[int | None]
    after: Sequence[int | None]

    def blanks(self, backbone: Backbone) -> "Blanks":
        opening, closing = backbone.frame(chat=False)
        text = [*opening, *self.before, None, *self.after, *closing]
        return Blanks(
            [backbone.mask_id if token is None else token for token in text], [len(opening) + len(self.before)]
        )


class Blanks(NamedTuple):
    """A whole input, and the positions to predict. A causal model reads the tokens there; any other sees masks."""

    tokens: Sequence[int]
    positions: Sequence[int]
    shared: int = 0  # how many of its first tokens other inputs have too


class ProbeSequence(Schedulable):
    answer: Tensor  # once it is done: log-probabilities [positions, vocab], on the host

    def __init__(self, backbone: Backbone, blanks: Blanks) -> None:
        self.backbone = backbone
        self._blanks = blanks
        can_share = backbone.block == 1 and backbone.can_cache
        self._shared = min(blanks.shared, blanks.positions[0] - 1) if can_share else 0
        self.size = len(blanks.tokens) - self._shared

    @property
    def cost(self) -> int:
        return self.size

    @property
    def stepper(self) -> Stepper:
        return _answer

    def query(self) -> Query:
        backbone = self.backbone
        tokens, positions, _ = self._blanks
        if backbone.block != 1:
            tokens = [backbone.mask_id if position in positions else token for position, token in enumerate(tokens)]
        if not self._shared:
            return Query(tokens, positions, range(len(tokens)))
        prefix = SharedPrefix(backbone.prefix_cache(tuple(tokens[: self._shared])), self._shared)
        slot = backbone.cache.slot(len(tokens), prefix)
        return Query(tokens, positions, range(self._shared, len(tokens) - 1), slot)

    def apply(self, step: Step) -> Update:
        self.answer = step.memory
        self.done = True
        return Update(draft=[], done=True, error=step.error)


def _answer(sequences: Sequence[ProbeSequence]) -> dict[ProbeSequence, Step]:
    queries = [sequence.query() for sequence in sequences]
    log_probs = sequences[0].backbone.predict(queries).log_softmax(dim=1).cpu()
    answers = log_probs.split([len(query.predicted) for query in queries])
    return {sequence: Step(memory=answer) for sequence, answer in zip(sequences, answers, strict=True)}
