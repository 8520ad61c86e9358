"""All the checks of one call. The cheap ones come first, and a text that fails one is read no further."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dlmsteer.errors import InputError
from dlmsteer.models.scorers import Entailment
from dlmsteer.tasks.rewrite.checks import Check, Meaning, OnTarget, Pair, Reader, Verdict, Wording, joined
from dlmsteer.tasks.rewrite.exact_checks import doubts, exact, names

PASSES = 0.5  # the probability from which a check is passed
# From here, a rewrite whose meaning or style is in doubt is offered for review: most such drafts are usable.
_DOUBTFUL = 0.2
_HOPELESS = 0.02  # a text whose chance has fallen to this is not worth reading on


class Assessment(NamedTuple):
    style: Verdict = Verdict(1)
    meaning: Verdict = Verdict(1)
    wording: Verdict = Verdict(1)
    doubts: Verdict = Verdict(1)  # of a fact, a name or a link
    own: Verdict = Verdict(1)  # of the user's checks

    @property
    def overall(self) -> Verdict:
        """The chance that a person would use the text as it is. A changed fact is named before a missed style."""
        found = joined(self)
        facts = joined([self.meaning, self.doubts])
        is_hidden = found.reason == self.style.reason and facts.probability <= PASSES
        return found._replace(reason=facts.reason) if is_hidden else found

    @property
    def passes_all(self) -> bool:
        return all(each.probability > PASSES for each in self)

    @property
    def is_sound(self) -> bool:
        """Whether it is fit to be offered."""
        style, meaning, *others = (each.probability for each in self)
        return min(style, meaning) >= _DOUBTFUL and min(others) >= PASSES


class Panel:
    def __init__(self, reader: Reader | None, verifier: Entailment | None, own: Sequence[Callable[..., Any]]) -> None:
        self.reader, self.verifier = reader, verifier
        self._always: list[tuple[str, Check]] = [*(("own", _users(each)) for each in own), ("style", OnTarget(reader))]
        self._of_rewrites: list[tuple[str, Check]] = [
            ("meaning", exact),
            ("doubts", doubts),
            ("meaning", partial(names, reader)),
            *self._always,
            ("meaning", Meaning(reader, verifier)),
        ]
        self._of_rewrites += [("wording", Wording(reader))] if reader else []

    def assess(self, pairs: Sequence[Pair], *, whole: bool = False) -> list[Assessment]:
        """The pairs all have a source, or none has. `whole` runs every check, even on a text that has failed."""
        found = [Assessment()] * len(pairs)
        for part, check in self._always if pairs and pairs[0].source is None else self._of_rewrites:
            left = [n for n, each in enumerate(found) if whole or each.overall.probability > _HOPELESS]
            for number, verdict in zip(left, check([pairs[number] for number in left]) if left else [], strict=True):
                found[number] = found[number]._replace(**{part: joined([getattr(found[number], part), verdict])})
        # What was not read to the end has not passed.
        for number, each in enumerate(found):
            if not whole and each.overall.probability <= _HOPELESS:
                found[number] = Assessment(meaning=each.overall._replace(probability=0))
        return found


def _users(check: Callable[..., Any]) -> Check:
    """A user's check takes sources and texts, and gives each a probability, alone or with a reason."""
    default = f"fails the check {getattr(check, '__name__', type(check).__name__)}"

    def run(pairs: Sequence[Pair]) -> list[Verdict]:
        given = check([pair.source for pair in pairs], [pair.text for pair in pairs])
        try:
            both = [each if isinstance(each, tuple) else (each, default) for each in given]
            found = [Verdict(float(probability), str(reason)) for probability, reason in both]
        except (TypeError, ValueError):
            found = []
        if len(found) != len(pairs) or not all(0 <= each.probability <= 1 for each in found):
            raise InputError(
                f"A check must return a number from 0 to 1 for each text. For {len(pairs)} it gave {given!r:.60}."
            )
        return found

    return run
