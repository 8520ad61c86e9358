"""Teaching a masked LM to rewrite, by masked diffusion on the answers of pairs, and to tell whether a text has a style.

Only a LoRA adapter is trained.
"""

import math
import random
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from dlmsteer import defaults
from dlmsteer.digests import path_digest
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.families.rewriter import Adapter, LowRank, Rewriter
from dlmsteer.models.kernels.linear import Product, cpu_can_pack, int8
from dlmsteer.models.loading import load_rewriter_base
from dlmsteer.options import GenerateOptions
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.continuing import Generation
from dlmsteer.training.loop import Loop, Observer
from dlmsteer.training.marking import Judged, MarkingLoss, from_pairs
from dlmsteer.training.pairs import Pair, hold_out
from dlmsteer.training.plans import RewriterPlan
from dlmsteer.training.rewriter_noise import Encoded, Noised, left_to_right, scattered

RANK = 16
_VALIDATION_PAIRS, _SAMPLES = 24, 2


def train_rewriter(
    pairs: Sequence[Pair],
    folder: Path,
    plan: RewriterPlan,
    device: str | None,
    observer: Observer,
    judged: Sequence[Judged] = (),
    scattered_share: float = 1 / 3,
) -> None:
    """Train an adapter, or resume training it, and save it in `folder`.

    It also learns to judge: as the `judged` texts show, or else whether a text has a style of the pairs.
    `scattered_share` of the batches are masked at random, and the others from left to right.
    """
    train, held_out = hold_out(pairs, plan.held_out, plan.seed)
    base = plan.base or str(defaults.EDITOR_FOLDER)
    judged = judged or from_pairs(train)
    loop = Loop(plan, folder, device, path_digest(base), train, judged)
    observer = observer if loop.is_main else Observer()

    rewriter, initial = load_rewriter_base(base, loop.device)
    examples = [_encode(pair, rewriter) for pair in train]
    longest = max(max(example.length, len(example.prompt + example.answer)) for example in examples)
    limit = min(plan.max_length, rewriter.window - 1)
    if longest > limit:
        raise InputError(
            f"The longest pair needs {longest:,} tokens, and the limit is {limit:,}. "
            "Split long pairs into sentences, or raise --max-length."
        )

    marking = MarkingLoss(rewriter, judged, loop.steps_per_epoch(len(examples)), initial.head)
    objective = _Objective(rewriter, initial, examples, marking, plan.epochs, scattered_share)
    validate = partial(objective.validate, held_out[:_VALIDATION_PAIRS], plan.batch_size)
    observer.log(f"Training on {len(train):,} pairs, with {len(held_out):,} held out.")
    # The tokens of a left-to-right pass. Cubing shrinks the effect of the noise that the loop adds as it sorts by them.
    lengths = [(example.length + 2 * len(example.answer)) ** 3 for example in examples]
    loop.run(objective, lengths, observer, from_scratch=False, report=validate)
    observer.log(f"Finished. {validate()}")
    styles = sorted({pair.style for pair in train})
    head = dict(zip(marking.topics, marking.head, strict=True))
    loop.finish(Adapter(initial.base, initial.revision, styles, objective.low_ranks(), head))


def _encode(pair: Pair, rewriter: Rewriter) -> Encoded:
    vocabulary = rewriter.vocabulary
    answer = vocabulary.encode(f" {pair.after}") + list(rewriter.stop_ids)
    return Encoded(vocabulary.encode_chat(pair.before, pair.style), answer)


class _Objective(torch.nn.Module):
    """Weighted cross-entropy at the masks of each answer, plus the loss of marking. The base is frozen."""

    def __init__(
        self,
        rewriter: Rewriter,
        initial: Adapter,
        examples: Sequence[Encoded],
        marking: MarkingLoss,
        epochs: float,
        scattered_share: float,
    ) -> None:
        super().__init__()
        self._rewriter = rewriter
        self._examples = examples
        self._epochs = epochs
        self._scattered_share = scattered_share
        self.marking = marking
        self._adapted = add_lora(rewriter.module, initial.layers)
        self.adapter = torch.nn.ModuleList(self._adapted.values())

    def low_ranks(self) -> dict[str, LowRank]:
        return {name: LowRank(layer.down, layer.up) for name, layer in self._adapted.items()}

    def forward(self, numbers: Sequence[int], progress: float) -> Tensor:
        add_noise = scattered if torch.rand(()) < self._scattered_share else left_to_right
        rewrites = add_noise([self._examples[number] for number in numbers], self._rewriter)
        return self._loss(rewrites) + self.marking(progress * self._epochs)

    @torch.no_grad()
    def validate(self, held_out: Sequence[Pair], batch_size: int) -> str:
        """Return the validation loss, under the same noise every time, and some rewrites of held-out texts."""
        if not held_out:
            return ""
        torch.manual_seed(0)
        examples = sorted((_encode(pair, self._rewriter) for pair in held_out), key=lambda pair: len(pair.prompt))
        batches = [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]
        losses = [self._loss(left_to_right(batch, self._rewriter)) for batch in batches]
        lines = [f"Validation loss {torch.stack(losses).mean():.3f}."]

        shown = random.sample(held_out, min(_SAMPLES, len(held_out)))
        requests = [Request(pair.before, history=[("system", pair.style)]) for pair in shown]
        sampler = Generation(Runner(self._rewriter), GenerateOptions(preset="fast", int8=False))
        for request, event in sampler.answer(requests):
            if event.result:
                lines.append(f"  {request.text}\n    → {event.result.text}")
        return "\n".join(lines)

    def _loss(self, batch: Noised) -> Tensor:
        tokens, positions, targets, weights, attends = (tensor.to(self._rewriter.device) for tensor in batch)
        predicted = weights > 0
        logits = self._rewriter.logits_under(attends, tokens, positions, predicted)
        losses = cross_entropy(logits, targets[predicted], reduction="none")
        return (losses * weights[predicted]).sum() / weights.sum()


# Low-rank adaptation (Hu et al. 2021) of a frozen model, whose own products run in int8 where that is fastest


class LoraLinear(torch.nn.Module):
    """Takes a linear layer's place. Its only parameters are the two low-rank matrices."""

    def __init__(self, frozen: Product, initial: LowRank) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = torch.nn.Parameter(initial.down.clone())
        self.up = torch.nn.Parameter(initial.up.clone())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.frozen(inputs) + linear(linear(inputs, self.down), self.up)


def add_lora(module: Any, initial: Mapping[str, LowRank]) -> dict[str, LoraLinear]:
    """Adapt every linear layer but the projection to the vocabulary. One that `initial` lacks begins unchanged."""
    in_int8 = module.device.type == "cpu" and cpu_can_pack()
    adapted = {}
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer is not module.get_output_embeddings():
            frozen = _in_int8(layer) if in_int8 else layer.forward
            adapted[name] = LoraLinear(frozen, initial.get(name) or _no_change(layer)).to(module.device)
            module.set_submodule(name, adapted[name])
    return adapted


def _no_change(layer: torch.nn.Linear) -> LowRank:
    """Return a new pair of matrices, whose product is zero."""
    down = torch.randn(RANK, layer.in_features) / math.sqrt(layer.in_features)
    return LowRank(down, up=torch.zeros(layer.out_features, RANK))


def _in_int8(layer: torch.nn.Linear) -> Product:
    """Return a frozen layer as a function that runs in int8, forward and backward."""
    with warnings.catch_warnings(action="ignore"):  # torch will drop the tensor type that FBGEMM's int8 needs
        forward = int8(layer.weight)
        backward = int8(layer.weight.T.contiguous())
    bias = layer.bias

    def product(inputs: Tensor) -> Tensor:
        outputs = _FrozenProduct.apply(inputs, forward, backward)
        return outputs if bias is None else outputs + bias

    return product


class _FrozenProduct(torch.autograd.Function):
    """A product with weights that need no gradient. The inputs' gradient is a product with their transpose."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context: Any, inputs: Tensor, forward: Product, backward: Product) -> Tensor:
        context.multiply = backward
        outputs = forward(inputs)
        # As a stock linear layer does, so that the layers after it also compute in 16 bits.
        return outputs.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else outputs

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.multiply(gradient), None, None
