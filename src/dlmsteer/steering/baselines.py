"""DLM-SWAI's two baselines: asking for a style in words (also `--style`), and activation steering."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dlmsteer.attributes.directions import Directions
from dlmsteer.attributes.fitting import has_counts
from dlmsteer.attributes.style import Style, builtin_styles, wording_of
from dlmsteer.config import Config
from dlmsteer.defaults import BUILTINS
from dlmsteer.digests import bytes_digest
from dlmsteer.errors import InputError, listing
from dlmsteer.io.disk import read_text
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, fold
from dlmsteer.steering.base import Control, Prompt, Steering

_MOST_CHARACTERS = 300


@dataclass(frozen=True, eq=False, kw_only=True)
class PromptSteering(Steering):
    """Asks for a style in the prompt, and leaves the logits alone."""

    asked: Style
    _journal_name = "PromptSteering"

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
        return None  # a model that drafts a rewrite is told the style already


def described(description: str) -> PromptSteering:
    """Return the steering for `--style`."""
    text = " ".join(description.split()).rstrip(".")
    if not 0 < len(text) <= _MOST_CHARACTERS:
        raise InputError(f"Describe the style in 1 to {_MOST_CHARACTERS} characters.")
    return PromptSteering(text, asked=Style(description=text))


def prompt_steering(source: str | Mapping[str, str], label: str) -> PromptSteering:
    """Ask for a class in the words of `source`: a built-in attribute, a mapping or JSON file of wordings, or none."""
    if not source:
        styles: Mapping[str, Style] = {label: Style(description=label)}
    elif isinstance(source, str) and fold(source) in BUILTINS:
        styles = builtin_styles(fold(source))
        if not has_counts(fold(source)):  # with no score table to help, use the stronger wording: sample texts
            styles = {name: style.replace(prefix=style.preface or style.prefix) for name, style in styles.items()}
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


AUTOMATIC_STRENGTH = 0.5


@dataclass(frozen=True, eq=False, kw_only=True)
class ActivationSteering(Steering):
    """Shifts the residual stream. The strength is relative to a typical state's length, split over the layers."""

    directions: Directions
    _journal_name = "ActivationSteering"

    def identity(self) -> object:
        return [super().identity(), bytes_digest([self.directions.vectors.tobytes()])]

    def for_drafts(self, is_other_model: bool) -> Steering | None:
        return None if is_other_model else self  # directions fit one model only

    def bind(self, backbone: Backbone, config: Config) -> Control:
        vectors = torch.tensor(self.directions.vectors[self.directions.classes.index(self.label)])
        name = backbone.vocabulary.name
        same_tokens = backbone.vocabulary.fingerprint == self.directions.fingerprint
        if not same_tokens or vectors.shape != (len(backbone.layers), backbone.config.hidden_size):
            raise InputError(
                f"These directions were made for {self.directions.model}, and do not fit {name}. "
                f"Refit them: dlmsteer fit-activations CORPUS --model {name} -o FILE"
            )
        chosen = chosen_layers(backbone, config)
        shifts = vectors.to(backbone.device) * self.signed(AUTOMATIC_STRENGTH) / len(chosen)
        control = Control()
        control.shifts = {layer: shifts[layer] for layer in chosen}
        return control


def chosen_layers(backbone: Backbone, config: Config) -> Sequence[int]:
    """Return the layers to steer at: the user's, or else the third quarter of them."""
    depth = len(backbone.layers)
    name = backbone.vocabulary.name
    if not depth:
        raise InputError(f"The layers of {name} share their weights, so none can be steered. Use a score table.")
    chosen = config.layer_numbers() or range(depth // 2, depth * 3 // 4 + 1)
    if max(chosen) >= depth:
        raise InputError(f"{name} has the layers 0 to {depth - 1}, so it cannot steer at {config.layers}.")
    return chosen
