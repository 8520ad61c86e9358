"""Teaching a masked LM to rewrite, by masked diffusion on the answers of pairs. Only a LoRA adapter is trained."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dlmsteer.digests import digest, path_digest
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.adapters import Adapter, LowRank
from dlmsteer.models.families.rewriter import BUILTIN_FOLDER, Rewriter
from dlmsteer.models.loading import load_rewriter_base
from dlmsteer.options import GenerateOptions
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.continuing import Generation
from dlmsteer.training.loop import Loop, Observer
from dlmsteer.training.lora import add_lora
from dlmsteer.training.pairs import Pair, hold_out
from dlmsteer.training.plans import RewriterPlan
from dlmsteer.training.rewriter_noise import Encoded, Noised, left_to_right, scattered

_SCATTERED_SHARE = 1 / 3  # of the batches
_REVIEWED_PAIRS, _SAMPLES = 24, 2


def train_rewriter(
    pairs: Sequence[Pair], folder: Path, plan: RewriterPlan, device: str | None, observer: Observer
) -> None:
    train, held_out = hold_out(pairs, plan.held_out, plan.seed)
    base = plan.base or str(BUILTIN_FOLDER)
    identity = digest(asdict(replace(plan, checkpoint_minutes=0)), path_digest(base), train)
    loop = Loop(plan, folder, identity, device)
    observer = observer if loop.is_main else Observer()

    rewriter, start = load_rewriter_base(base, loop.device)
    examples = [_encode(pair, rewriter) for pair in train]
    longest = max(max(example.length, len(example.prompt + example.answer)) for example in examples)
    if longest > (limit := min(plan.max_length, rewriter.window - 1)):
        raise InputError(
            f"The longest pair needs {longest:,} tokens, and the limit is {limit:,}. "
            "Split long pairs into sentences, or raise --max-length."
        )

    objective = _Objective(rewriter, start, examples)
    review = partial(objective.review, held_out[:_REVIEWED_PAIRS], plan.batch_size)
    observer.log(f"Training on {len(train):,} pairs, with {len(held_out):,} held out.")
    lengths = [(example.length + 2 * len(example.answer)) ** 3 for example in examples]  # cubed, to sort them finely
    loop.run(objective, lengths, observer, from_scratch=False, review=review)
    observer.log(f"Finished. {review()}")
    styles = sorted({pair.style for pair in train})
    loop.finish(Adapter(start.base, start.revision, styles, objective.low_ranks()))


def _encode(pair: Pair, rewriter: Rewriter) -> Encoded:
    vocabulary = rewriter.vocabulary
    answer = vocabulary.encode(f" {pair.after}") + list(rewriter.stop_ids)
    return Encoded(vocabulary.encode_chat(pair.before, pair.style), answer)


class _Objective(torch.nn.Module):
    """Weighted cross-entropy on the masked tokens of each answer. Its parameters are the adapter's alone."""

    def __init__(self, rewriter: Rewriter, start: Adapter, examples: Sequence[Encoded]) -> None:
        super().__init__()
        self._rewriter = rewriter
        self._examples = examples
        self._adapted = add_lora(rewriter.module, start.layers)
        self.adapter = torch.nn.ModuleList(self._adapted.values())

    def low_ranks(self) -> dict[str, LowRank]:
        return {name: LowRank(layer.down, layer.up) for name, layer in self._adapted.items()}

    def forward(self, numbers: Sequence[int], share: float) -> Tensor:
        add_noise = scattered if torch.rand(()) < _SCATTERED_SHARE else left_to_right
        return self._loss(add_noise([self._examples[number] for number in numbers], self._rewriter))

    @torch.no_grad()
    def review(self, held_out: Sequence[Pair], batch_size: int) -> str:
        """Return the validation loss, under the same noise every time, and some rewrites of held-out texts."""
        if not held_out:
            return ""
        torch.manual_seed(0)
        examples = sorted((_encode(pair, self._rewriter) for pair in held_out), key=lambda each: len(each.prompt))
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
        tokens, positions, targets, weights, attends = (each.to(self._rewriter.device) for each in batch)
        predicted = weights > 0
        logits = self._rewriter.logits_under(attends, tokens, positions, predicted)
        losses = cross_entropy(logits, targets[predicted], reduction="none")
        return (losses * weights[predicted]).sum() / weights.sum()
