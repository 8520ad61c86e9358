"""Proposing by diffusion: a trained rewriter is told the name of a style, and fills in a canvas under the steering."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from dlmsteer.errors import InputError, listing
from dlmsteer.models.families.rewriter import PARAPHRASE, Rewriter
from dlmsteer.names import fold
from dlmsteer.steering.base import Steering
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.results import Event, Request
from dlmsteer.tasks.rewrite.chats.base import Chat
from dlmsteer.tasks.rewrite.loop import Candidate, Work
from dlmsteer.tasks.rewrite.pieces import spliced
from dlmsteer.tasks.rewrite.prompts import POINTLESS
from dlmsteer.tasks.rewrite.proposers.drafter import NOTHING_TO_KEEP, RETRY_TEMPERATURE


@dataclass(frozen=True)
class DiffusionDrafter:
    rewriter: Rewriter
    chat: Chat  # which runs the rewriter
    numbers: range  # of this round's drafts. Draft 0 is at `temperature`, and later ones are freer
    temperature: float
    is_helper: bool  # whether it is another model than the one that the steering was given for

    def __call__(self, works: Sequence[Work]) -> Generator[Event, None, list[tuple[Work, Candidate]]]:
        asked = [(work, self._request(work, number)) for work in works for number in self.numbers]
        temperature = self.temperature if self.numbers[0] == 0 else max(self.temperature, RETRY_TEMPERATURE)
        results = yield from self.chat.write([request for _, request in asked], temperature)
        proposed = []
        for (work, request), result in zip(asked, results, strict=True):
            if result.text is None:
                work.error = result.error
            elif POINTLESS not in result.text:
                candidate = Candidate(spliced(work.passage.pieces, result.text.strip()), "draft", result.trace or ())
                if result.finish_reason == "length":
                    candidate.reject("is cut off")
                proposed.append((work, candidate))
            elif request.draft == 0:
                work.given_up = NOTHING_TO_KEEP
        return proposed

    def _request(self, work: Work, number: int) -> Request:
        style = taught_style(self.rewriter, work.target.steering)
        steering = [acting for each in work.target.steering if (acting := each.for_drafts(self.is_helper))]
        return replace(work.request, text=work.source, steering=steering, history=[("system", style)], draft=number)


def taught_style(rewriter: Rewriter, steering: Sequence[Steering]) -> str:
    """Return the style to ask a rewriter for. A table whose class it does not know steers a plain paraphrase."""
    choices = listing(rewriter.styles, 20)
    known = []
    for each in steering:
        if each.style is None or each.strength == 0:
            continue
        name = each.style.taught_as or fold(each.style.description)
        if name in rewriter.styles:
            known.append(name)
        elif isinstance(each, PromptSteering):
            raise InputError(
                f"The diffusion rewriter was not taught the style {each.label!r}. It knows {choices}. "
                "Choose one of those or another drafter, or teach it with `dlmsteer train rewriter`."
            )
    if known:
        return known[0]
    if len(rewriter.styles) == 1:
        return rewriter.styles[0]
    if PARAPHRASE not in rewriter.styles:
        raise InputError(f"This rewriter knows several styles. Choose one with --style: {choices}.")
    return PARAPHRASE
