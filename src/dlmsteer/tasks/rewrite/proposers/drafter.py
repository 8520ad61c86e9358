"""Proposing by paraphrase: a chat model drafts from examples, steered by the tables, and is told why a draft failed."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rapidfuzz.fuzz import ratio

from dlmsteer.tasks.results import Event, Request
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.chats.base import Chat
from dlmsteer.tasks.rewrite.loop import Candidate, Work
from dlmsteer.tasks.rewrite.pieces import spliced

RETRY_TEMPERATURE = 0.7
NOTHING_TO_KEEP = "It seems to be only abuse, with no point to keep."


@dataclass(frozen=True)
class Drafter:
    chat: Chat
    numbers: range  # of this round's drafts. Drafts 0 and 1 are at `temperature`, and later ones are freer
    temperature: float
    is_helper: bool = True  # whether it is another model than the one that the steering was given for

    def __call__(self, works: Sequence[Work]) -> Generator[Event, None, list[tuple[Work, Candidate]]]:
        styles = works[0].target.styles
        if all(style.is_builtin for style in styles):
            self.chat.expect(*prompts.drafting(styles, ""))
        asked = [(work, self._request(work, number)) for work in works for number in self.numbers]
        temperature = self.temperature if self.numbers[0] < 2 else max(self.temperature, RETRY_TEMPERATURE)
        results = yield from self.chat.write([request for _, request in asked], temperature)
        found = []
        for (work, request), result in zip(asked, results, strict=True):
            if result.text is None:
                work.error = result.error
            elif prompts.POINTLESS not in result.text:
                paragraphs = _paragraphs(result.text, work.source)
                text = max(paragraphs, key=partial(ratio, work.source))
                candidate = Candidate(spliced(work.passage.pieces, " ".join(text.split())), "draft", result.trace or ())
                if result.finish_reason == "length" and text == paragraphs[-1]:
                    candidate.reject("is cut off")
                found.append((work, candidate))
            elif request.draft == 0 and not work.best:
                work.given_up = NOTHING_TO_KEEP
        return found

    def _request(self, work: Work, number: int) -> Request:
        """Every other draft is told what is wrong with the best one so far."""
        drafts = [each.verdict for each in work.candidates if each.origin == "draft" and number % 2]
        reason = max(drafts, key=lambda each: each.probability).reason if drafts else ""
        earlier = [(each.source, each.text) for each in work.earlier if each.best]
        history, text = prompts.drafting(work.target.styles, work.source, reason, earlier)
        steering = [own for each in work.target.steering if (own := each.for_drafts(self.is_helper))]
        request = replace(work.request, text=text, steering=steering, history=history, draft=number)
        return replace(request, length=len(work.source), source=work.source)


def _paragraphs(answer: str, source: str) -> list[str]:
    """Split a chat model's answer, which may put a greeting or an introduction around its one-paragraph rewrite."""
    paragraphs = re.split(r"\n\s*\n|(?<=:)\s*\n", answer.removeprefix("Text:").strip())
    introduces = len(paragraphs) > 1 and paragraphs[0].endswith(":") and ":" not in source
    return paragraphs[1:] if introduces else paragraphs
