"""Fine-tuning an encoder into a classifier, to serve as a judge."""

import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from dlmsteer import defaults
from dlmsteer.attributes.corpus import Example
from dlmsteer.attributes.splits import split
from dlmsteer.backbones.hardware import pick_device, pick_dtype
from dlmsteer.backbones.loading import fetching
from dlmsteer.errors import InputError, check_number, listing
from dlmsteer.files import require_new_folder

CARD, VERSION = "dlmsteer.json", 1


@dataclass(frozen=True, kw_only=True)
class Training:
    base: str = defaults.CLASSIFIER_BASE
    epochs: int = 3
    max_minutes: float | None = None
    learning_rate: float = 1e-4
    batch_size: int = 16
    max_length: int = 64  # a longer text is cut into windows of this many tokens, each with the text's label
    held_out: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        check_number("epochs", self.epochs, 1, 1000, whole=True)
        if self.max_minutes is not None:
            check_number("max_minutes", self.max_minutes, 0.001)
        check_number("learning_rate", self.learning_rate, 0, 1)
        check_number("batch_size", self.batch_size, 1, 4096, whole=True)
        check_number("max_length", self.max_length, 8, 8192, whole=True)
        check_number("held_out", self.held_out, 0, 0.9)


def train_classifier(
    examples: Iterable[Example],
    folder: Path,
    training: Training,
    *,
    device: str | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> list[Example]:
    """Save a stock transformers classifier in `folder`, and return the examples held out from it."""
    require_new_folder(folder)
    parts = split(examples, {"held out": training.held_out, "train": 1 - training.held_out}, training.seed)
    labels = sorted({example.label for part in parts.values() for example in part})
    if len(labels) < 2:
        raise InputError("A classifier needs texts of at least two classes.")
    if missing := {*labels} - {example.label for example in parts["train"]}:
        raise InputError(f"No text of {listing(missing)} is left to train on. Add texts, or lower --held-out.")
    torch.manual_seed(training.seed)
    with fetching(training.base):
        tokenizer = transformers.AutoTokenizer.from_pretrained(training.base, trust_remote_code=False)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            training.base,
            id2label=dict(enumerate(labels)),
            label2id={label: number for number, label in enumerate(labels)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
        )
    tokenizer.model_max_length = min(tokenizer.model_max_length, training.max_length)  # it will judge in such windows
    encoded = tokenizer(
        [example.text for example in parts["train"]],
        truncation=True,
        return_overflowing_tokens=True,
        split_special_tokens=True,
    )
    windows = [
        (ids, labels.index(parts["train"][owner].label))
        for ids, owner in zip(encoded["input_ids"], encoded["overflow_to_sample_mapping"], strict=True)
    ]
    _optimise(model.to(pick_device(device)), tokenizer, windows, training, progress)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_card(folder, {"version": VERSION, "training": asdict(training), "texts": len(parts["train"])})
    return parts["held out"]


def read_card(folder: Path) -> dict[str, Any]:
    """Return what `train classifier` noted about a model, or nothing for a model from elsewhere."""
    return json.loads((folder / CARD).read_text(encoding="utf-8")) if (folder / CARD).is_file() else {}


def write_card(folder: Path, entries: dict[str, Any]) -> None:
    (folder / CARD).write_text(json.dumps(read_card(folder) | entries, indent=2), encoding="utf-8")


def _optimise(
    model: Any,
    tokenizer: Any,
    windows: Sequence[tuple[list[int], int]],
    training: Training,
    progress: Callable[[float], None],
) -> None:
    """The learning rate follows the epochs or the clock, whichever is further on, so a timed run still anneals."""
    sizes = Counter(label for _, label in windows)
    balance = torch.tensor([1 / sizes[label] for label in range(len(sizes))], device=model.device)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    rng = random.Random(training.seed)
    batches = [batch for _ in range(training.epochs) for batch in _batches(windows, training.batch_size, rng)]
    start = time.monotonic()
    model.train()
    for step, batch in enumerate(batches):
        elapsed = (time.monotonic() - start) / 60 / training.max_minutes if training.max_minutes else 0
        if (share := max((step + 0.5) / len(batches), elapsed)) >= 1:
            break
        optimiser.param_groups[0]["lr"] = training.learning_rate * min(share / 0.1, (1 - share) / 0.9)
        inputs = tokenizer.pad({"input_ids": [ids for ids, _ in batch]}, return_tensors="pt").to(model.device)
        truth = torch.tensor([label for _, label in batch], device=model.device)
        with torch.autocast(model.device.type, torch.bfloat16, pick_dtype(None, model.device) == torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(**inputs).logits, truth, weight=balance)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        progress(share)
    model.eval()


def _batches(
    windows: Sequence[tuple[list[int], int]], size: int, rng: random.Random
) -> list[list[tuple[list[int], int]]]:
    """Return one epoch's batches in random order, each of similar lengths."""
    ordered = sorted(windows, key=lambda window: len(window[0]) * rng.uniform(0.8, 1.2))
    batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
    rng.shuffle(batches)
    return batches
