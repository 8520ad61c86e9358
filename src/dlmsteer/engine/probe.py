"""Rows that ask the model about some positions, and write nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dlmsteer.engine.row import Step, Work
from dlmsteer.engine.updates import Update
from dlmsteer.kernels.cache import Opening
from dlmsteer.kernels.queries import Query
from dlmsteer.models.backbone import Backbone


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
    """A whole input, and the places to predict. A causal model reads the tokens there; any other sees masks."""

    tokens: Sequence[int]
    places: Sequence[int]
    shared: int = 0  # how many of its first tokens other inputs have too


class ProbeRow(Work):
    answer: Tensor  # once it is done: log-probabilities [places, vocab], on the host

    def __init__(self, backbone: Backbone, blanks: Blanks) -> None:
        self.backbone, self._blanks = backbone, blanks
        can_share = backbone.block == 1 and backbone.can_cache
        self._shared = min(blanks.shared, blanks.places[0] - 1) if can_share else 0
        self.size = len(blanks.tokens) - self._shared

    @property
    def cost(self) -> int:
        return self.size

    @property
    def stepper(self) -> Callable[[Sequence[Any]], Mapping[Any, Step]]:
        return _answer

    def query(self) -> Query:
        backbone, (tokens, places, _) = self.backbone, self._blanks
        if backbone.block != 1:
            tokens = [backbone.mask_id if place in places else token for place, token in enumerate(tokens)]
        if not self._shared:
            return Query(tokens, places, range(len(tokens)))
        slot = backbone.cache.slot(len(tokens), Opening(backbone.opening(tuple(tokens[: self._shared])), self._shared))
        return Query(tokens, places, range(self._shared, len(tokens) - 1), slot)

    def apply(self, step: Step) -> Update:
        self.answer, self.done = step.memory, True
        return Update(draft=[], done=True, error=step.error)


def _answer(rows: Sequence[ProbeRow]) -> dict[ProbeRow, Step]:
    queries = [row.query() for row in rows]
    answers = (
        rows[0].backbone.predict(queries).log_softmax(dim=1).cpu().split([len(each.predicted) for each in queries])
    )
    return {row: Step(memory=answer) for row, answer in zip(rows, answers, strict=True)}
