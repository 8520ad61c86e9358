"""Training a classifier, to serve as a judge or, having seen a denoiser's noise, as its guide."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from dlmsteer.errors import InputError, listing
from dlmsteer.io.corpus import Example, split
from dlmsteer.models.backbone import NO_REMOTE_CODE, Backbone
from dlmsteer.models.kernels.tensors import padded
from dlmsteer.models.loading import fetching, load_backbone, load_vocabulary
from dlmsteer.training.denoiser import new_config, new_tokenizer, noisy_embeddings, redrawn
from dlmsteer.training.loop import Loop, Observer
from dlmsteer.training.plans import SCRATCH, ClassifierPlan

CARD, VERSION = "dlmsteer.json", 1
# By process: the highest t/T at which a guide has anything to read, and the power that skews its times toward 0. A
# uniform process goes on redrawing tokens to its end, so only what a guide does at low noise lasts.
_NOISE = {"simplex": (0.45, 1), "masked": (0.8, 1), "uniform": (1.0, 4)}


def train_classifier(
    examples: Iterable[Example], folder: Path, plan: ClassifierPlan, device: str | None, observer: Observer
) -> list[Example]:
    """Save a stock transformers classifier in `folder`, and return the examples held out from it."""
    parts = split(examples, {"held out": plan.held_out, "train": 1 - plan.held_out}, plan.seed)
    labels = sorted({example.label for part in parts.values() for example in part})
    if len(labels) < 2:
        raise InputError("A classifier needs texts of at least two classes.")
    missing = set(labels) - {example.label for example in parts["train"]}
    if missing:
        raise InputError(f"No text of {listing(missing)} is left to train on. Add texts, or lower --held-out.")
    loop = Loop(plan, folder, device, parts["train"])
    texts = [example.text for example in parts["train"]]
    denoiser = load_backbone(load_vocabulary(plan.denoiser), device="cpu") if plan.denoiser else None
    tokenizer, model = _starting_model(plan, labels, texts, denoiser)
    tokenizer.model_max_length = min(tokenizer.model_max_length, plan.max_length)  # it will judge in such windows
    encoded = tokenizer(texts, truncation=True, return_overflowing_tokens=True, split_special_tokens=True)
    class_numbers = [labels.index(parts["train"][number].label) for number in encoded["overflow_to_sample_mapping"]]
    objective = _Objective(model, encoded["input_ids"], class_numbers, denoiser)
    loop.run(objective, [len(ids) for ids in encoded["input_ids"]], observer, from_scratch=plan.base == SCRATCH)
    loop.finish(model, tokenizer)
    if not loop.is_main:  # of several processes, only one writes and validates
        return []
    write_card(folder, {"version": VERSION, "training": asdict(plan), "texts": len(texts)})
    return parts["held out"]


def read_card(folder: Path) -> dict[str, Any]:
    """Return what `train classifier` noted about a model, or nothing for a model from elsewhere."""
    return json.loads((folder / CARD).read_text(encoding="utf-8")) if (folder / CARD).is_file() else {}


def write_card(folder: Path, entries: dict[str, Any]) -> None:
    (folder / CARD).write_text(json.dumps(read_card(folder) | entries, indent=2), encoding="utf-8")


def load_tokenizer(name: str) -> Any:
    with fetching(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _starting_model(
    plan: ClassifierPlan, labels: list[str], texts: Sequence[str], denoiser: Backbone | None
) -> tuple[Any, Any]:
    """Return a tokenizer, and a new or pretrained encoder with a head for the labels."""
    head = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
        "problem_type": "single_label_classification",
    }
    if plan.base == SCRATCH:
        tokenizer = denoiser.vocabulary.tokenizer if denoiser else new_tokenizer(texts, size=8192)
        return tokenizer, transformers.ModernBertForSequenceClassification(new_config(tokenizer, plan, **head))
    tokenizer = load_tokenizer(plan.base)
    if denoiser and tokenizer.get_vocab() != denoiser.vocabulary.ids:
        raise InputError(
            f"{plan.base} and {plan.denoiser} have different vocabularies. "
            f"Start from the denoiser itself, from an encoder with its tokenizer, or from {SCRATCH}."
        )
    with fetching(plan.base), _without_load_report():
        options = {"dtype": torch.float32, "use_safetensors": True, **NO_REMOTE_CODE}
        kind = transformers.AutoModelForSequenceClassification
        return tokenizer, kind.from_pretrained(plan.base, ignore_mismatched_sizes=True, **head, **options)


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Keep transformers from warning that the head is untrained, which is why we are about to train it."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


class _Objective(torch.nn.Module):
    """Cross-entropy, with the classes weighted equally."""

    def __init__(
        self, model: Any, windows: Sequence[list[int]], class_numbers: Sequence[int], denoiser: Backbone | None
    ) -> None:
        super().__init__()
        self.model = model
        self._windows = windows
        self._truths = class_numbers
        self._denoiser = denoiser
        self._class_weights = [1 / size for _, size in sorted(Counter(class_numbers).items())]

    def forward(self, numbers: Sequence[int], progress: float) -> Tensor:
        """Return the loss on the windows of these `numbers`. A window is a text, or a part of a long one."""
        tokens = padded([self._windows[number] for number in numbers], -1).to(self.model.device)
        logits = self.model(inputs_embeds=self._embed(tokens), attention_mask=(tokens >= 0).long()).logits.float()
        targets = tokens.new_tensor([self._truths[number] for number in numbers])
        return torch.nn.functional.cross_entropy(logits, targets, weight=logits.new_tensor(self._class_weights))

    def _embed(self, tokens: Tensor) -> Tensor:
        """Embed `tokens` [sequences, length], where -1 is padding. A guide sees each text at a random noise level."""
        embed = self.model.get_input_embeddings()
        inputs = embed(tokens.clamp(min=0))
        denoiser = self._denoiser
        if denoiser is None:
            return inputs
        is_text = ~torch.isin(tokens, tokens.new_tensor([-1, *denoiser.vocabulary.added]))
        rows, positions = is_text.nonzero(as_tuple=True)
        noisiest, power = _NOISE[denoiser.process]
        times = noisiest * torch.rand(len(tokens), device=tokens.device)[rows] ** power
        if denoiser.process == "simplex":
            noisy = noisy_embeddings(tokens[is_text], times, embed.weight).to(inputs.dtype)
        elif denoiser.process == "uniform":
            noisy = embed(redrawn(tokens[is_text], times, denoiser.bans.isfinite().nonzero()[:, 0].to(tokens.device)))
        else:
            noisy = embed(redrawn(tokens[is_text], times, tokens.new_tensor([denoiser.mask_id])))
        return inputs.index_put((rows, positions), noisy)
