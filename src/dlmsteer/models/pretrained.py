"""Loading and batching for the models that judge, measure and guide."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from dlmsteer.errors import InputError, listing
from dlmsteer.models.backbone import NO_REMOTE_CODE
from dlmsteer.models.hardware import pick_device, pick_dtype, unplanned_attention
from dlmsteer.models.kernels.tensors import by_length
from dlmsteer.models.loading import checkpoint_digest, fetching, refuse_diffusion
from dlmsteer.names import fold

_BATCH_TOKENS = 4096
_CPU_BATCH_TOKENS = 1024


def load_pretrained(auto_class: Any, name: str, device: str | None, *, fast: bool = False) -> tuple[Any, Any]:
    """Return a tokenizer that reads "[SEP]" in a text as letters, and a model: in float32, unless `fast` or on CUDA."""
    target = pick_device(device)
    dtype = pick_dtype(None, target) if fast or target.type == "cuda" else torch.float32
    with fetching(name):
        refuse_diffusion(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True, trust_remote_code=False)
        model, report = auto_class.from_pretrained(
            name, dtype=dtype, use_safetensors=True, output_loading_info=True, **NO_REMOTE_CODE
        )
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))  # which nothing reads
    if missing:
        raise InputError(f"{name} was not trained for this job: it lacks the weights {listing(missing, 3)}.")
    positions = getattr(model.config, "max_position_embeddings", tokenizer.model_max_length + 2)
    tokenizer.model_max_length = min(tokenizer.model_max_length, positions - 2)  # RoBERTa reserves two
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, model.to(target).eval().requires_grad_(False)


def forward_all(tokenizer: Any, model: Any, encoded: Any, **options: Any) -> Iterator[tuple[list[int], Any]]:
    """Run the model over a tokenizer's unpadded output, and yield each batch's text numbers and output."""
    names = {"input_ids", "token_type_ids"}.intersection(encoded, tokenizer.model_input_names)
    lengths = [len(ids) for ids in encoded["input_ids"]]
    most_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _BATCH_TOKENS
    for batch in by_length(range(len(lengths)), lambda number: lengths[number], most_tokens):
        unpadded = {name: [encoded[name][number] for number in batch] for name in names}
        inputs = tokenizer.pad(unpadded, return_tensors="pt")
        with unplanned_attention(model.device):
            output = model(**inputs.to(model.device), **options)
        yield batch, output


class Classifier:
    """A Hugging Face sequence classifier of texts, or of pairs of texts, as judges and guides use it."""

    def __init__(self, name: str, device: str | None, *, fast: bool = True) -> None:
        self.name = name
        kind = transformers.AutoModelForSequenceClassification
        self.tokenizer, self.model = load_pretrained(kind, name, device, fast=fast)
        self.digest = checkpoint_digest(name)
        config = self.model.config
        self.labels: list[str] = [config.id2label[number] for number in range(config.num_labels)]
        self.independent_labels = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        self.entailment = next((n for n, label in enumerate(self.labels) if fold(label).startswith("entail")), None)

    def logits(self, texts: Sequence[str]) -> Tensor:
        """Return [texts, labels]. A long text is read in windows, which count by their length."""
        encoded = self.tokenizer(list(texts), truncation=True, return_overflowing_tokens=True)
        text_numbers = torch.tensor(encoded["overflow_to_sample_mapping"])  # [windows]
        lengths = torch.tensor([float(len(ids)) for ids in encoded["input_ids"]])
        weighted = self.encoded_logits(encoded) * lengths[:, None]
        sums = torch.zeros(len(texts), len(self.labels)).index_add_(0, text_numbers, weighted)
        return sums / text_numbers.bincount(weights=lengths)[:, None]

    def pair_logits(self, premises: Sequence[str], hypotheses: Sequence[str]) -> Tensor:
        return self.encoded_logits(self.tokenizer(list(premises), list(hypotheses), truncation=True))

    def encoded_logits(self, encoded: Any) -> Tensor:
        logits = torch.zeros(len(encoded["input_ids"]), len(self.labels))
        for numbers, output in forward_all(self.tokenizer, self.model, encoded):
            logits[numbers] = output.logits.float().cpu()
        return logits
