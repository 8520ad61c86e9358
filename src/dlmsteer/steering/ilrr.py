"""`--steer like:FILE`: writing like one reference text, by ILRR (Avrahami and Nachmani 2026, arXiv 2601.21647)."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from dlmsteer.config import Config
from dlmsteer.digests import digest
from dlmsteer.errors import InputError
from dlmsteer.io.disk import read_text
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import Control, Reference, Steering
from dlmsteer.steering.baselines import chosen_layers
from dlmsteer.text.words import tidy

AUTOMATIC_STRENGTH = 1.0
REACH = 3  # positions on each side, over which states are averaged
_MOST_CHARACTERS = 50_000  # that are read. An output uses as many tokens as it has itself


@dataclass(frozen=True, eq=False, kw_only=True)
class LikeText(Steering):
    """Pulls hidden states toward a reference text's. The strength is α, split evenly over the layers."""

    text: str
    most_strength: ClassVar[int] = 20
    _journal_name = "LikeText"

    def identity(self) -> object:
        return [super().identity(), digest(self.text)]

    def bind(self, backbone: Backbone, config: Config) -> Control:
        if backbone.block or backbone.process != "masked" or config.simplex:
            raise InputError(
                "like:FILE needs masked diffusion that reads both ways, as in ModernBERT, LLaDA or Dream. "
                f"Steer {backbone.vocabulary.name} with --style or a score table."
            )
        layers = chosen_layers(backbone, config)
        weights = dict.fromkeys(layers, self.signed(AUTOMATIC_STRENGTH) / len(layers))
        return _Following(Reference(backbone.vocabulary.encode(f" {self.text}"), weights, REACH))


class _Following(Control):
    def __init__(self, reference: Reference) -> None:
        self.reference = reference


def like_file(name: str) -> LikeText:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"After 'like:' comes a text file to write like, and there is no file {name!r}.")
    text = " ".join(tidy(read_text(path)[:_MOST_CHARACTERS]).split())
    if not text:
        raise InputError(f"{name} is empty. Put a text to write like into it.")
    return LikeText(f"like {path.name}", text=text)
