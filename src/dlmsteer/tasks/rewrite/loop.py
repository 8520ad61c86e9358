"""The loop of rewriting: draft candidates for each passage, check them, choose, and report how it went.

The loop knows no style, and spends more only on the passages that still need it. A verdict is a probability of passing.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from urllib.parse import unquote

from dlmsteer.engine.jobs import Commit
from dlmsteer.errors import InputError
from dlmsteer.tasks.base import Attempt, Event, Outcome, Request, extend_trace, failure, result_of
from dlmsteer.tasks.rewrite.checking import Assessment, Checker, pair_without_source
from dlmsteer.tasks.rewrite.checks import ALREADY, FOREIGN, IN_DOUBT, REACHED, Pair, Target, Verdict
from dlmsteer.tasks.rewrite.passages import Passage, Piece, assembled, join, protected_phrases, shown
from dlmsteer.text.formats import structure
from dlmsteer.text.words import tidy

_MOST_REASONS = 5  # in a text's `review_reason`. A traced result has every passage's
_WORTH_REVIEW = 0.3  # from this chance of being usable, a rewrite is offered
CONTEXT = 2  # how many earlier passages a passage is rewritten and checked beside
# The "usage" of [text](page#usage), [label]: #usage, href="#usage" or [[page#usage]].
_LINK_FRAGMENT = re.compile(r"""(?:\]\(|\]:|href=["']?|\[\[)[ <]?[^\s#()"'\[\]]*+#([^\n)"'>|\]]++)""")


@dataclass(eq=False)
class Candidate:
    pieces: Sequence[Piece]
    origin: str  # "draft" if a model wrote it whole, or "edit" if single words were replaced
    trace: Sequence[Commit] = ()
    assessment: Assessment | None = None  # None until it is checked, or a drafter rejects it
    writer: str | None = None  # the model's name
    by_chat: bool = False  # whether that is a chat model, and no trained rewriter

    def reject(self, reason: str) -> None:
        self.assessment = Assessment(wording=Verdict(0, reason))

    @property
    def verdict(self) -> Verdict:
        return self.assessment.usable(self.by_chat) if self.assessment else Verdict(0)


@dataclass(eq=False)
class PassageState:
    """One passage, and the candidates that have been drafted for it."""

    passage: Passage
    target: Target
    request: Request  # the text's, with this passage's number as its `part`, so that it has its own seed
    earlier: Sequence["PassageState"] = ()  # the passages just before it
    source_verdict: Verdict = field(default=Verdict(0))  # on the passage as given, by style and the user's checks
    candidates: list[Candidate] = field(default_factory=list)
    why_hopeless: str = ""  # why no rewrite is possible. Empty while one may be
    error: InputError | str | None = None

    @property
    def source(self) -> str:
        return shown(self.passage.pieces)

    @property
    def pieces(self) -> Sequence[Piece]:
        """The passage as it now stands: the best candidate, or else the source."""
        return (self.best or self.passage).pieces

    @property
    def best(self) -> Candidate | None:
        """Of the eligible candidates, the one that is likeliest to be usable."""
        return likeliest([candidate for candidate in self.candidates if self.is_eligible(candidate)])

    @property
    def writer(self) -> str | None:
        best = self.best
        return best.writer if best else None

    def is_eligible(self, candidate: Candidate) -> bool:
        """Say whether a candidate may replace the source, if only for a person to review.

        The reader may doubt it, but no rule may refuse it. And its style must be likelier than that the source is fine.
        """
        assessment = candidate.assessment
        if not assessment or candidate.verdict.probability < _WORTH_REVIEW:
            return False
        passes_rules = min(assessment.doubts.probability, assessment.user.probability) >= IN_DOUBT
        return passes_rules and assessment.style.probability > self.source_verdict.probability

    def has_reached(self, probability: float) -> bool:
        """Say whether the best candidate passes every check, and is at least so likely to be usable."""
        best = self.best
        is_clean = best and best.assessment and best.assessment.is_beyond_doubt
        return bool(best and is_clean and best.verdict.probability >= probability)

    @property
    def status(self) -> str:
        """It was "already" on target, a rewrite "reached" that or only came "closer", or the source is "kept"."""
        if self.source_verdict.probability >= ALREADY:
            return "already"
        if not self.best:
            return "kept"
        return "reached" if self.has_reached(REACHED) else "closer"

    def pair(self, candidate: Candidate) -> Pair:
        return Pair(
            self.source,
            shown(candidate.pieces),
            self.target,
            protected=protected_phrases(self.passage.pieces),
            before=" ".join(shown(state.pieces) for state in self.earlier),
            unmasked=[self.passage.for_style_check(candidate.pieces)],
        )


def likeliest(candidates: Sequence[Candidate]) -> Candidate | None:
    return max(candidates, key=lambda candidate: candidate.verdict.probability, default=None)


# A drafter maps passages to candidates, and yields events as it writes. It may see why earlier candidates failed.
Drafts = Generator[Event, None, list[tuple[PassageState, Candidate]]]
Drafter = Callable[[Sequence[PassageState]], Drafts]


def rewrite_all(
    states: Sequence[PassageState], drafters: Sequence[Drafter], checker: Checker, enough: float
) -> Iterator[Event]:
    """Try the drafters in order on each passage that is off target, until a candidate's probability is `enough`.

    Neighbours take turns, so that each sees what became of those before it. Passages further apart share batches.
    """
    assessments = checker.assess([pair_without_source(state.passage, state.target) for state in states])
    for state, assessment in zip(states, assessments, strict=True):
        state.source_verdict = assessment.overall
        state.error = state.source_verdict.error
        if state.source_verdict.reason == FOREIGN:
            state.why_hopeless = f"The text {FOREIGN}."

    for turn in range(CONTEXT + 1):
        pending = [state for state in states if state.request.part % (CONTEXT + 1) == turn]
        pending = [state for state in pending if state.status != "already"]
        for drafter in drafters:
            pending = [
                state for state in pending if not (state.has_reached(enough) or state.error or state.why_hopeless)
            ]
            if pending:
                drafts = yield from drafter(pending)
                add_and_check(drafts, checker)


def add_and_check(drafts: Sequence[tuple[PassageState, Candidate]], checker: Checker) -> None:
    """Give each passage those of its drafts that are new, and check them in one batch."""
    unchecked = []
    for state, candidate in drafts:
        text = shown(candidate.pieces)
        if any(text == shown(earlier.pieces) for earlier in state.candidates):
            continue
        state.candidates.append(candidate)
        if text == state.source and not candidate.assessment:
            candidate.reject("changes nothing")
        if not candidate.assessment:
            unchecked.append((state, candidate))
    assessments = checker.assess([state.pair(candidate) for state, candidate in unchecked], stop_early=True)
    for (state, candidate), assessment in zip(unchecked, assessments, strict=True):
        candidate.assessment = assessment
        state.error = state.error or assessment.overall.error


def final_event(request: Request, states: Sequence[PassageState], checker: Checker, *, traced: bool) -> Event:
    """Put a text's chosen candidates together, and say whether a person should review it. `traced` adds the rest."""
    target = checker.target(request)
    rest = [assessment.overall for _, assessment in checker.assess_rest(request, [state.passage for state in states])]
    for error in [state.error for state in states] + [verdict.error for verdict in rest]:
        if error:
            return failure(request, "rewrite", error)
    _add_doubts(request.text, states, has_judge=checker.can_judge(target))
    _reject_changes_of_markup(request.text, states, checker.options.format)
    text = _rewritten(request.text, states)
    if banned := target.banned_in(tidy(text)):
        cause = "it is protected, or no rewrite without it passed the checks. Lift the ban, or edit it by hand."
        return failure(request, "rewrite", f"Cannot remove the banned {banned[0]!r}: {cause}")

    faults_elsewhere = [f"The text {verdict.reason}." for verdict in rest if verdict.probability < IN_DOUBT]
    status = _overall_status([state.status for state in states] + ["kept"] * len(faults_elsewhere))
    reasons = _passages_reasons(request.text, states) + faults_elsewhere
    if status == "reached" and math.prod(state.best.verdict.probability for state in states if state.best) < REACHED:
        status = "closer"
        reasons.append("Each change passed the checks, but among so many, one may well be wrong.")
    if not checker.can_judge(target):
        reasons.append("No model read this text, so only word counts have judged its style.")
    reason = " ".join(reasons[:_MOST_REASONS]) or None
    details: dict[str, object] = {"rewrite_status": status, "needs_review": bool(reason), "review_reason": reason}
    details["writer"] = " and ".join(sorted({state.writer for state in states if state.writer})) or None
    if traced:
        details |= _explanation(states)
    return Event.of(result_of(request, "rewrite", text, "stop" if text.strip() else "empty", **details))


def _rewritten(source: str, states: Sequence[PassageState]) -> str:
    return assembled(source, [(state.passage, join(state.pieces)) for state in states])


def _overall_status(statuses: Sequence[str]) -> str:
    """Return a text's status: that of its off-target passages if they all agree, and otherwise "closer"."""
    off_target = set(statuses) - {"already"}
    if not off_target:
        return "already"
    return off_target.pop() if len(off_target) == 1 else "closer"


def _passages_reasons(text: str, states: Sequence[PassageState]) -> list[str]:
    """Say why each passage needs review, first those whose facts are likeliest to have changed."""
    flagged = [state for state in sorted(states, key=_facts_kept) if _review_reason(state)]
    reasons = []
    for state in flagged[:_MOST_REASONS]:
        line = text.count("\n", 0, state.passage.start) + 1
        opening = " ".join(state.source.split()[:3])
        place = f'Line {line}, at "{opening}": ' if len(states) > 1 else ""
        reasons.append(f"{place}{_review_reason(state)}")
    return reasons


def _facts_kept(state: PassageState) -> float:
    """Return the chance that a passage's facts are unchanged."""
    best = state.best
    return best.assessment.facts.probability if best and best.assessment else 1.0


def _review_reason(state: PassageState) -> str | None:
    if state.status in ("already", "reached"):
        return None
    if state.best:
        return f"The checks have a doubt: the rewrite {state.best.verdict.reason}."
    if state.why_hopeless:
        return state.why_hopeless
    if nearest := likeliest(state.candidates):
        return f"No rewrite passed the checks. The best one {nearest.verdict.reason}."
    return f"The text {state.source_verdict.reason}. No rewrite was proposed."


def _add_doubts(source: str, states: Sequence[PassageState], has_judge: bool) -> None:
    """Flag for review each rewrite of a heading that a link points to, and all if no model has judged them."""
    links = {_anchor(unquote(fragment)): fragment for fragment in _LINK_FRAGMENT.findall(source)}
    for state in states:
        heading = join([piece for piece in state.passage.pieces if piece.text[0] not in "<]"])  # no <tag> or ](url)
        link = links.get(_anchor(heading))
        doubt = Verdict(IN_DOUBT, f"breaks the link to #{link}" if link else "was judged by word counts alone")
        for candidate in state.candidates:
            if candidate.assessment and (link or (candidate.assessment.is_beyond_doubt and not has_judge)):
                candidate.assessment = candidate.assessment._replace(doubts=doubt)


def _anchor(heading: str) -> str:
    """Reduce a heading or a link's fragment to its letters, so that "Set-up 2" matches "setup-2" on any site."""
    return re.sub(r"[\W\d_]", "", heading.lower())


def _reject_changes_of_markup(source: str, states: Sequence[PassageState], format: str | None) -> None:
    """Reject each rewrite that passes by itself but changes the markup around it, as by opening a list.

    One parse of the whole text finds them all. The next best candidates take their places, and are tested in turn.
    """
    old_markup = _markup(source, [state.passage.end for state in states], format)
    while any(state.best for state in states):
        chosen = [state.best for state in states]
        growth = accumulate(len(join(state.pieces)) - len(join(state.passage.pieces)) for state in states)
        ends = [state.passage.end + grown for state, grown in zip(states, growth, strict=True)]
        try:
            new_markup = _markup(_rewritten(source, states), ends, format)
        except InputError:  # the rewrites have made the document invalid
            new_markup = [["invalid"]] * len(old_markup)
        if new_markup == old_markup:
            return
        last_change = next(filter(None, chosen))  # which is blamed for a difference that follows it
        for candidate, old, new in zip([*chosen, None], old_markup, new_markup, strict=True):
            last_change = candidate or last_change
            if old != new:
                last_change.reject("changes the markup")


def _markup(text: str, ends: list[int], format: str | None) -> list[list[str]]:
    """Return a text's markup in groups: what lies up to each of the offsets `ends`, and what follows the last."""
    parts: list[list[str]] = [[] for _ in range(len(ends) + 1)]
    for offset, markup in structure(text, format):
        parts[bisect_right(ends, offset)].append(markup)
    return parts


def _explanation(states: Sequence[PassageState]) -> dict[str, object]:
    """Return the fields of a traced result: the chosen commits, every candidate, and each passage's outcome."""
    trace: list[Commit] = []
    attempts = []
    outcomes = []
    for state in states:
        best = state.best
        source = join(state.passage.pieces)
        extend_trace(trace, best.trace if best else ())
        for candidate in state.candidates:
            reason = "passed, but another is better" if state.is_eligible(candidate) else candidate.verdict.reason
            attempt = Attempt(
                source=source,
                text=join(candidate.pieces),
                origin=candidate.origin,
                verdict="chosen" if candidate is best else reason,
                chance=round(candidate.verdict.probability, 3),
            )
            attempts.append(attempt)
        outcome = Outcome(
            source=source,
            text=join(state.pieces),
            status=state.status,
            reason=_review_reason(state),
            start=state.passage.start,
            writer=state.writer,
        )
        outcomes.append(outcome)
    return {"trace": tuple(trace), "attempts": tuple(attempts), "passages": tuple(outcomes)}
