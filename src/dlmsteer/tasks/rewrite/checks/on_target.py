"""Whether a text has each of its target's styles. A reading level is measured, and any other style is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from dlmsteer.errors import InputError
from dlmsteer.tasks.rewrite.checks.base import WEIGHTS, Measures, Pair, Verdict, joined, limited, verdicts
from dlmsteer.tasks.rewrite.checks.reader import QUESTIONS, Reader
from dlmsteer.tasks.rewrite.target import Aim
from dlmsteer.text.grade import grade_level, word_grade
from dlmsteer.text.words import is_foreign, words_kept

FOREIGN = "is not in English, so its style cannot be judged"


@dataclass(frozen=True)
class OnTarget:
    reader: Reader | None

    def __call__(self, pairs: Sequence[Pair]) -> list[Verdict]:
        found = iter(verdicts(self.measure([(aim, pair) for pair in pairs for aim in pair.target.aims])))
        styles = [(pair, joined([_language(pair), *(next(found) for _ in pair.target.aims)])) for pair in pairs]
        return [joined([self._unless_formula(pair, style), _bans(pair)]) for pair, style in styles]

    def _unless_formula(self, pair: Pair, style: Verdict) -> Verdict:
        """Pass a short line that is off target, if the reader finds that it is only a greeting or the like."""
        if not (self.reader and pair.may_be_formula and style.probability < WEIGHTS["thresholds"]["already"]):
            return style
        [answer] = self.reader.styles([(QUESTIONS["formula"], pair.judged or pair.text)])
        return Verdict(1) if not isinstance(answer, InputError) and answer[0] > 0 else style

    def measure(self, asked: Sequence[tuple[Aim, Pair]]) -> list[Measures | InputError]:
        """A near-copy of a text that is off target tends to fool the reader, so the share of kept words counts too."""
        is_read = [(aim.style, pair.judged or pair.text) for aim, pair in asked if self._reads(aim)]
        answers = iter(self.reader.styles(is_read) if self.reader else [])
        found: list[Measures | InputError] = []
        for aim, pair in asked:
            reason = f"is not clearly {aim.style.description}"
            if aim.style.grade:
                low, high = aim.style.grade
                # No rewrite can make a name easier. But a text that is full of long names is not easy as it is.
                grade = (grade_level(pair.text) or 0.0) if pair.source is None else word_grade(pair.text)
                model, score = "level", min(grade - low, high - grade)
                side = "hard" if grade - low > high - grade else "easy"
                reason = f"is too {side}, at about grade {max(grade, 1):.0f}"
            elif not self._reads(aim):
                found.append(Measures("unread", {"score": limited(aim.log_odds(pair.judged or pair.text))}, reason))
                continue
            elif isinstance(answer := next(answers), InputError):
                found.append(answer)
                continue
            else:
                model, score = "style", answer[0]
            values = {"score": limited(score)}
            if pair.source is not None:
                model, values["kept"] = f"{model} of a rewrite", words_kept(pair.source, pair.text) or 0
            found.append(Measures(model, values, reason))
        return found

    def _reads(self, aim: Aim) -> bool:
        """A guide is a model that reads, and the user has chosen it."""
        return bool(self.reader) and not aim.style.grade and not aim.steering.is_guide


def _language(pair: Pair) -> Verdict:
    """The prompts, the tables and the grade are for English. A guide may know other languages."""
    needs_english = any(not aim.steering.is_guide for aim in pair.target.aims)
    return Verdict(0, FOREIGN) if needs_english and is_foreign(pair.text) else Verdict(1)


def _bans(pair: Pair) -> Verdict:
    found = pair.target.forbidden(pair.judged or pair.text)
    return Verdict(0, f"has the banned {found[0]!r}") if found else Verdict(1)
