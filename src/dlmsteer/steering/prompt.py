"""Asking for a style in words: `--style`, and the prompt-only baseline."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import InputError, listing
from dlmsteer.files.disk import read_text
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, fold
from dlmsteer.steering.base import Prompt, Steering
from dlmsteer.styles.builtin_tables import has_counts
from dlmsteer.styles.style import Style, builtin_styles
from dlmsteer.styles.wordings import wording_of

_MOST_CHARACTERS = 300


@dataclass(frozen=True, eq=False, kw_only=True)
class PromptSteering(Steering):
    asked: Style

    def identity(self) -> object:
        return [super().identity(), *wording_of(self.asked)]

    def check(self, vocabulary: Vocabulary) -> None:
        if self.away or self.strength is not None:
            raise InputError("Prompt steering has no strength or direction. Drop the @STRENGTH.")

    def reword(self, prompt: Prompt) -> Prompt:
        return prompt.worded(wording_of(self.asked))

    @property
    def style(self) -> Style:
        return self.asked

    @property
    def instruction(self) -> str:
        return wording_of(self.asked).instruction

    def for_drafts(self, is_other_model: bool) -> None:
        return None


def described(description: str) -> PromptSteering:
    if not 0 < len(text := " ".join(description.split()).rstrip(".")) <= _MOST_CHARACTERS:
        raise InputError(f"Describe the style in 1 to {_MOST_CHARACTERS} characters.")
    return PromptSteering(text, asked=Style(description=text))


def prompt_steering(source: str | Mapping[str, str], label: str) -> PromptSteering:
    """`source` is a built-in attribute, a mapping from class to wording or a JSON file of one, or empty."""
    if not source:
        styles: Mapping[str, Style] = {label: Style(description=label)}
    elif isinstance(source, str) and fold(source) in BUILTINS:
        styles = builtin_styles(fold(source))
        if not has_counts(fold(source)):  # words are all that it has, so they are the best ones
            styles = {name: each.replace(prefix=each.preface or each.prefix) for name, each in styles.items()}
    else:
        given = _read_wordings(Path(source)) if isinstance(source, str) else source
        styles = {name: Style(description=name, instruction=text, prefix=text) for name, text in given.items()}
    label = choose(label, styles, "class")
    return PromptSteering(label, asked=styles[label])


def _read_wordings(path: Path) -> dict[str, str]:
    try:
        return {name: text.strip() for name, text in json.loads(read_text(path)).items()}
    except (FileNotFoundError, json.JSONDecodeError, AttributeError):
        raise InputError(
            f"After 'prompt:' comes a JSON file that maps each class to its wording, or one of "
            f"{listing(BUILTINS)}. {path} is neither."
        ) from None
