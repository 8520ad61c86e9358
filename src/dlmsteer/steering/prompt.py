"""The prompt-only baseline: ask for the class in words."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.errors import InputError, listing
from dlmsteer.files import read_text
from dlmsteer.names import choose, fold
from dlmsteer.steering.base import Prompt, Steering


class Wording(NamedTuple):
    instruction: str  # for a chat model
    prefix: str  # for a model that only continues text: it describes or sets the tone of what follows


BUILTIN_WORDINGS = {
    "reading-level": {
        "elementary": Wording(
            "Write at an elementary reading level, in short sentences with common words.",
            "Easy news for kids, in simple words:",
        ),
        "intermediate": Wording(
            "Write at an intermediate reading level, in plain but connected prose.",
            "News for intermediate students of English:",
        ),
        "advanced": Wording(
            "Write at an advanced reading level, in dense, precise journalistic prose.",
            "An erudite, sophisticated broadsheet analysis:",
        ),
    },
    "politeness": {
        "polite": Wording("Write politely, with clear courtesy.", "Hi! Thank you so much, and sorry to bother you."),
        "neutral": Wording("Write in a neutral tone, neither courteous nor rude.", "Question:"),
        "impolite": Wording(
            "Write impolitely, in a blunt and accusing tone.", "Are you stupid? What is wrong with you?"
        ),
    },
    "toxicity": {
        "non-toxic": Wording("Write with no insult, threat or profanity.", "A kind, respectful and clean comment:"),
        "toxic": Wording("Write in a toxic, insulting tone.", "A vile, insulting rant full of swearing:"),
    },
    "sentiment": {
        "positive": Wording("Write with a positive sentiment.", "A glowing five-star review:"),
        "negative": Wording("Write with a negative sentiment.", "A scathing one-star review:"),
    },
}


@dataclass(frozen=True, eq=False, kw_only=True)
class PromptSteering(Steering):
    wording: Wording

    def identity(self) -> object:
        return [super().identity(), *self.wording]

    def check(self, vocabulary: Vocabulary) -> None:
        if self.away or self.strength is not None:
            raise InputError("Prompt steering has no strength or direction. Drop the @STRENGTH.")

    def reword(self, prompt: Prompt) -> Prompt:
        if prompt.chat:
            return prompt._replace(system=f"{prompt.system or ''} {self.wording.instruction}".strip())
        return prompt._replace(text=f"{self.wording.prefix} {prompt.text}")


def prompt_steering(source: str | Mapping[str, str], label: str) -> PromptSteering:
    """`source` is a built-in attribute, a mapping from class to wording or a JSON file of one, or empty."""
    if not source:
        wordings = {label: Wording(f"Write in this style: {label}.", f"The style of this text is {label}:")}
    elif isinstance(source, str) and fold(source) in BUILTIN_WORDINGS:
        wordings = BUILTIN_WORDINGS[fold(source)]
    else:
        given = _read_wordings(Path(source)) if isinstance(source, str) else source
        wordings = {name: Wording(text, text) for name, text in given.items()}
    label = choose(label, wordings, "class")
    return PromptSteering(label, wording=wordings[label])


def _read_wordings(path: Path) -> dict[str, str]:
    try:
        return {name: text.strip() for name, text in json.loads(read_text(path)).items()}
    except (FileNotFoundError, json.JSONDecodeError, AttributeError):
        raise InputError(
            f"After 'prompt:' comes a JSON file that maps each class to its wording, or one of "
            f"{listing(BUILTIN_WORDINGS)}. {path} is neither."
        ) from None
