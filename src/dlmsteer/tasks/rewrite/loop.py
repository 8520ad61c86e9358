"""Propose, check, choose. This loop knows no style, and spends more only on the passages that still need it."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from dlmsteer.engine.jobs import Commit
from dlmsteer.errors import InputError
from dlmsteer.tasks.base import Event, Request
from dlmsteer.tasks.rewrite.checks import FOREIGN, WEIGHTS, Measures, Pair, Verdict, log_odds
from dlmsteer.tasks.rewrite.panel import Assessment, Panel
from dlmsteer.tasks.rewrite.passages import Passage, Piece, protected_phrases, shown
from dlmsteer.tasks.rewrite.target import Target

ALREADY: float = WEIGHTS["thresholds"]["already"]  # a source that is so likely to be on target is left alone
REACHED: float = WEIGHTS["thresholds"]["reached"]  # a rewrite that is so likely to be usable needs no review
IN_VIEW = 2  # how many earlier passages a passage is rewritten and checked beside


@dataclass(eq=False)
class Candidate:
    pieces: Sequence[Piece]
    origin: str  # edit or draft
    trace: Sequence[Commit] = ()
    assessment: Assessment | None = None  # a proposer sets this only where it knows of a fault

    def reject(self, reason: str) -> None:
        self.assessment = Assessment(wording=Verdict(0, reason))

    @property
    def log_prob(self) -> float:
        return sum(math.log(max(each.probability, 1e-6)) for each in self.trace)

    @property
    def verdict(self) -> Verdict:
        """The checks' verdict, with a drafter's own confidence: one that hesitated has more often gone wrong."""
        found = self.assessment.overall if self.assessment else Verdict(0)
        if not (found.probability and self.trace):
            return found
        own = {"log_prob": self.log_prob} if self.origin == "draft" else {}
        return Measures(self.origin, {"checks": log_odds(found.probability), **own}, found.reason).verdict()


@dataclass(eq=False)
class Work:
    """One passage, and what has been proposed for it."""

    passage: Passage
    target: Target
    request: Request  # with the passage's own noise
    earlier: Sequence["Work"] = ()  # the passages just before it
    as_it_is: Verdict = field(default=Verdict(0))  # on the source
    candidates: list[Candidate] = field(default_factory=list)
    given_up: str = ""  # why no rewrite is possible, as a proposer has found
    error: InputError | str | None = None

    @property
    def source(self) -> str:
        return shown(self.passage.pieces)

    @property
    def text(self) -> str:
        """The passage as it now stands."""
        return shown(best.pieces) if (best := self.best) else self.source

    def pair(self, candidate: Candidate) -> Pair:
        protected, before = protected_phrases(self.passage.pieces), " ".join(each.text for each in self.earlier)
        judged = self.passage.judged(candidate.pieces)
        return Pair(self.source, shown(candidate.pieces), self.target, protected, before, judged)

    @property
    def best(self) -> Candidate | None:
        """Of the candidates that pass, the one that is likeliest to be usable."""
        passed = [each for each in self.candidates if each.assessment and self.passes(each.assessment)]
        return max(passed, key=lambda each: each.verdict.probability, default=None)

    def passes(self, found: Assessment) -> bool:
        """It must be sound, and nearer to the style than the source is."""
        return found.is_sound and found.style.probability > self.as_it_is.probability

    @property
    def status(self) -> str:
        if self.as_it_is.probability >= ALREADY:
            return "already"
        if not ((best := self.best) and best.assessment):
            return "kept"
        return "reached" if best.verdict.probability >= REACHED and best.assessment.passes_all else "closer"


# It adds candidates to each work, and may see why the earlier ones failed.
Proposer = Callable[[Sequence[Work]], Generator[Event, None, list[tuple[Work, Candidate]]]]


def alone(passage: Passage, target: Target) -> Pair:
    """Return a passage as it is checked with no source."""
    judged = passage.judged(passage.pieces)
    return Pair(None, shown(passage.pieces), target, judged=judged, may_be_formula=passage.is_short_line)


def rewrite_all(works: Sequence[Work], rounds: Sequence[Proposer], panel: Panel, enough: float) -> Iterator[Event]:
    """Go through the rounds, until a passage has a candidate whose chance of being usable is `enough`.

    Neighbours take turns, so that each sees what became of those before it. Passages further apart share batches.
    """
    sources = panel.assess([alone(work.passage, work.target) for work in works], whole=True)
    for work, found in zip(works, sources, strict=True):
        work.as_it_is, work.error = found.overall, found.overall.error
        if work.as_it_is.reason == FOREIGN:
            work.given_up = f"The text {FOREIGN}."
    for turn, propose in product(range(IN_VIEW + 1), rounds):
        wanting = [work for work in works if work.request.part % (IN_VIEW + 1) == turn and _wants_more(work, enough)]
        new = []
        for work, candidate in (yield from propose(wanting)) if wanting else []:
            if not candidate.assessment and shown(candidate.pieces) == work.source:
                candidate.reject("changes nothing")
            if shown(candidate.pieces) not in [shown(each.pieces) for each in work.candidates]:
                work.candidates.append(candidate)
                new += [] if candidate.assessment else [(work, candidate)]
        pairs = [work.pair(candidate) for work, candidate in new]
        for (work, candidate), assessment in zip(new, panel.assess(pairs), strict=True):
            candidate.assessment, work.error = assessment, work.error or assessment.overall.error


def _wants_more(work: Work, enough: float) -> bool:
    best = work.best
    is_good = best and best.assessment and best.assessment.passes_all and best.verdict.probability >= enough
    return not (work.status == "already" or is_good or work.error or work.given_up)
