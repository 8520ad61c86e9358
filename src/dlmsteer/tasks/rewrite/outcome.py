"""From the work on a text's passages to its result, with the truth about how it went."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from urllib.parse import unquote

from dlmsteer.engine.jobs import Commit
from dlmsteer.errors import InputError
from dlmsteer.tasks.base import Attempt, Event, Outcome, Request, extend_trace, failure, result_of
from dlmsteer.tasks.rewrite.checking import Checker
from dlmsteer.tasks.rewrite.checks import Verdict
from dlmsteer.tasks.rewrite.loop import REACHED, Work
from dlmsteer.tasks.rewrite.panel import PASSES
from dlmsteer.tasks.rewrite.passages import assembled, join
from dlmsteer.text.formats import structure
from dlmsteer.text.words import tidy

_FRAGMENT = re.compile(r"""(?:\]\(|\]:|href=["']?|\[\[)[ <]?[^\s#()"'\[\]]*+#([^\n)"'>|\]]++)""")  # of a link
_UNREAD = "No model read this text, so only word counts have judged its style."


def final_event(request: Request, works: Sequence[Work], checker: Checker, *, traced: bool) -> Event:
    target = checker.target(request)
    rest = [each.overall for each, _ in checker.rest(request, [work.passage for work in works])]
    error = next(filter(None, [*(work.error for work in works), *(each.error for each in rest)]), None)
    if error:
        return failure(request, "rewrite", error)
    flagged = [f"The text {each.reason}." for each in rest if each.probability < PASSES]
    links = {_anchor(unquote(each)): each for each in _FRAGMENT.findall(request.text)}
    for work in works:
        _doubt(work, links, checker.reads(target))
    _keep_structure(request.text, works, checker.options.format)
    text = _text(request.text, works)
    if left := target.forbidden(tidy(text)):
        reason = "it is protected, or no rewrite without it passed the checks. Lift the ban, or edit it by hand."
        return failure(request, "rewrite", f"Cannot remove the banned {left[0]!r}: {reason}")
    passages = tuple(map(_outcome, works))
    # A text has reached its target only if every passage has, and is kept only if none has moved.
    statuses = {each.status for each in passages} - {"already"} | ({"kept"} if flagged else set())
    status = "already" if not statuses else statuses.pop() if len(statuses) == 1 else "closer"
    doubt = next((each.reason for each in map(_outcome, sorted(works, key=_facts_kept)) if each.reason), None)
    if status == "reached" and math.prod(work.best.verdict.probability for work in works if work.best) < REACHED:
        status, doubt = "closer", "Each change passed the checks, but among so many, one may well be wrong."
    doubt = doubt or (flagged[0] if flagged else None if checker.reads(target) else _UNREAD)
    details: dict[str, object] = {"rewrite_status": status, "needs_review": bool(doubt), "review_reason": doubt}
    if traced:
        trace: list[Commit] = []
        for work in works:
            extend_trace(trace, work.best.trace if work.best else ())
        details |= {"trace": tuple(trace), "attempts": tuple(_attempts(works)), "passages": passages}
    return Event.of(result_of(request, "rewrite", text, "stop" if text.strip() else "empty", **details))


def _facts_kept(work: Work) -> float:
    """Return the chance that a passage's facts are unchanged, by which the doubt that matters most is named."""
    found = work.best.assessment if work.best else None
    return found.meaning.probability * found.doubts.probability if found else 1.0


def _outcome(work: Work) -> Outcome:
    source, best, reason = join(work.passage.pieces), work.best, None
    if best and work.status == "closer":
        reason = f"The checks have a doubt: the rewrite {best.verdict.reason}."
    elif work.status == "kept":
        nearest = max(work.candidates, key=lambda each: each.verdict.probability, default=None)
        reason = f"The text {work.as_it_is.reason}. No rewrite was proposed."
        reason = f"No rewrite passed the checks. The best one {nearest.verdict.reason}." if nearest else reason
        reason = work.given_up or reason
    return Outcome(source=source, text=_current(work), status=work.status, reason=reason, start=work.passage.start)


def _current(work: Work) -> str:
    return join((work.best or work.passage).pieces)


def _text(source: str, works: Sequence[Work]) -> str:
    return assembled(source, [(work.passage, _current(work)) for work in works])


def _keep_structure(source: str, works: Sequence[Work], format: str | None) -> None:
    """Refuse each rewrite that is sound alone, but changes the markup around it. One reading finds them all."""
    old = _markup(source, [work.passage.end for work in works], format)
    while any(work.best for work in works):
        chosen = [work.best for work in works]
        growth = accumulate(len(_current(work)) - len(join(work.passage.pieces)) for work in works)
        ends = [work.passage.end + grown for work, grown in zip(works, growth, strict=True)]
        try:
            new = _markup(_text(source, works), ends, format)
        except InputError:  # the rewrites have made it invalid
            new = [["invalid"]] * len(old)
        if new == old:
            return
        latest = next(filter(None, chosen))  # a difference is blamed on the last change before it
        for best, was, now in zip([*chosen, None], old, new, strict=True):
            latest = best or latest
            if was != now:
                latest.reject("changes the markup")


def _markup(text: str, ends: list[int], format: str | None) -> list[list[str]]:
    """Cut a text's structure at these offsets."""
    parts: list[list[str]] = [[] for _ in range(len(ends) + 1)]
    for offset, item in structure(text, format):
        parts[bisect_right(ends, offset)].append(item)
    return parts


def _doubt(work: Work, links: dict[str, str], is_read: bool) -> None:
    """Doubt a rewrite that no model has read, or that changes a heading whose words are the anchor of a link."""
    link = links.get(_anchor(join([each for each in work.passage.pieces if each.text[0] not in "<]"])))
    doubt = Verdict(PASSES, f"breaks the link to #{link}" if link else "was judged by word counts alone")
    for each in work.candidates:
        if each.assessment and (link or (each.assessment.passes_all and not is_read)):
            each.assessment = each.assessment._replace(doubts=doubt)


def _anchor(text: str) -> str:
    """Keep only the letters, on which all ways of making an anchor agree."""
    return re.sub(r"[\W\d_]", "", text.lower())


def _attempts(works: Sequence[Work]) -> Iterator[Attempt]:
    for work in works:
        for each in work.candidates:
            is_sound = work.best and each.assessment and work.passes(each.assessment)
            reason = "passed, but another is better" if is_sound else each.verdict.reason
            yield Attempt(
                source=join(work.passage.pieces),
                text=join(each.pieces),
                origin=each.origin,
                verdict="chosen" if each is work.best else reason,
                chance=round(each.verdict.probability, 3),
            )
