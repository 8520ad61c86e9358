"""Training a denoiser for any of the three processes. Step reduction is the same loss on fewer timesteps."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy

from dlmsteer.digests import digest
from dlmsteer.engine import uniform
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.io.corpus import Example
from dlmsteer.io.splits import split
from dlmsteer.models.families.denoiser import KEY, Card, Denoiser
from dlmsteer.models.families.masked_lm import MaskedLM
from dlmsteer.models.kernels.tensors import padded
from dlmsteer.models.loading import load_backbone, load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options.tasks import GenerateOptions
from dlmsteer.steering import tta
from dlmsteer.tasks.generate.continuing import Generation
from dlmsteer.tasks.results import Request
from dlmsteer.training.loop import Loop, Observer
from dlmsteer.training.noising import draw_times, noisy_embeddings, redrawn
from dlmsteer.training.plans import SCRATCH, DenoiserPlan
from dlmsteer.training.scratch import new_config, new_tokenizer

_PROMPTED, _GAPPED = 0.25, 0.1  # the shares of examples with a clean start, and with clean tokens scattered about
_REVIEWED_BATCHES = 8


def train_denoiser(
    examples: Iterable[Example], folder: Path, plan: DenoiserPlan, device: str | None, observer: Observer
) -> None:
    parts = split(examples, {"held out": plan.held_out, "train": 1 - plan.held_out}, plan.seed)
    if not parts["train"]:
        raise InputError("No text is left to train on. Add texts, or lower --held-out.")
    loop = Loop(plan, folder, digest(asdict(replace(plan, checkpoint_minutes=0)), parts["train"]), device)
    base = _base(plan, [example.text for example in parts["train"]])
    longest = min(plan.max_length, base.window - sum(map(len, base.vocabulary.frame)))
    train, held_out = (_windows(parts[name], base.vocabulary, plan.join, longest) for name in ("train", "held out"))
    before = base.card if isinstance(base, Denoiser) else None
    card = Card(
        process=plan.process or base.process,
        timesteps=plan.timesteps[-1],
        token_times=bool(before and before.token_times) if plan.token_times is None else plan.token_times,
        lengths=np.bincount([len(window) for window in train]).tolist(),
    )
    setattr(base.module.config, KEY, asdict(card))
    objective = _Objective(Denoiser(base.module.to(loop.device), base.vocabulary), train, plan.timesteps)
    lengths, review = [len(window) for window in train], partial(objective.review, held_out, plan)
    observer = observer if loop.is_main else Observer()
    observer.log(f"{base.module.num_parameters():,} parameters, {sum(lengths):,} tokens. {review()}")
    loop.run(objective, lengths, observer, from_scratch=plan.base == SCRATCH, review=review)
    observer.log(f"Finished. {review()}")
    loop.finish(base.module, base.vocabulary.tokenizer)


def _base(plan: DenoiserPlan, texts: Sequence[str]) -> MaskedLM:
    if plan.base == SCRATCH and plan.process:
        tokenizer = new_tokenizer(texts, plan.vocabulary_size)
        return MaskedLM(transformers.ModernBertForMaskedLM(new_config(tokenizer, plan)), Vocabulary(tokenizer, SCRATCH))
    base = None if plan.base == SCRATCH else load_backbone(load_vocabulary(plan.base), device="cpu", dtype="float32")
    if plan.process is None and not (isinstance(base, Denoiser) and base.process != "masked"):
        raise InputError("Step reduction needs --model DIR, from `train simplex` or `train uniform`.")
    if not isinstance(base, MaskedLM) or base.vocabulary.has_chat_template:
        raise InputError(f"Training starts from an encoder with no chat template, which {plan.base} is not.")
    if plan.process is None and isinstance(base, Denoiser) and plan.timesteps[0] >= base.card.timesteps:
        raise InputError(f"{plan.base} already has {base.card.timesteps} timesteps. Give fewer with --timesteps.")
    return base


def _windows(examples: Sequence[Example], vocabulary: Vocabulary, join: int, longest: int) -> list[list[int]]:
    """Encode the texts, joined in runs of 1 to `join` within each label, and cut them to the `longest`."""
    by_label, rng, texts = defaultdict(list), random.Random(0), []
    for example in examples:
        by_label[example.label].append(example.text)
    for waiting in by_label.values():
        while waiting:
            texts.append(" ".join(waiting.pop() for _ in range(min(len(waiting), rng.randint(1, join)))))
    rng.shuffle(texts)
    return [
        ids[start : start + longest] for ids in vocabulary.encode_all(texts) for start in range(0, len(ids), longest)
    ]


class _Objective(torch.nn.Module):
    """Cross-entropy on the clean tokens, as a prefix LM that has also seen fixed words anywhere."""

    def __init__(self, backbone: Denoiser, windows: Sequence[list[int]], timesteps: Sequence[int]) -> None:
        super().__init__()
        self.module, self._backbone, self._windows, self._timesteps = backbone.module, backbone, windows, timesteps
        self._allowed = backbone.bans.isfinite().nonzero()[:, 0]

    def forward(self, numbers: Sequence[int], share: float) -> Tensor:
        timesteps = self._timesteps[int(share * len(self._timesteps))]
        return self._loss([self._windows[number] for number in numbers], timesteps)

    @torch.no_grad()
    def review(self, held_out: Sequence[list[int]], plan: DenoiserPlan) -> str:
        """Return the validation loss, under the same noise every time, and two samples."""
        training, size, losses = self.training, plan.batch_size, []
        self.eval()
        torch.manual_seed(0)
        for start in range(0, min(len(held_out), _REVIEWED_BATCHES * size), size):
            losses.append(float(self._loss(held_out[start : start + size], plan.timesteps[-1])))
        sampler = Generation(Runner(self._backbone), GenerateOptions(steps=16, max_new_tokens=24))
        events = sampler.run([Request("", sample=sample) for sample in range(2)])
        samples = [repr(event.text) for event in events if event.result]
        self.train(training)
        return (f"Validation loss {np.mean(losses):.3f}. " if losses else "") + f"Samples: {', '.join(samples)}"

    def _loss(self, windows: Sequence[list[int]], timesteps: int) -> Tensor:
        backbone, card = self._backbone, self._backbone.card
        opening, closing = backbone.vocabulary.frame
        tokens = padded([[*opening, *window, *closing] for window in windows], -1).to(backbone.device)
        tokens, attention = tokens.clamp(min=0), tokens >= 0
        rows, columns = _noisy_places(attention, len(opening), len(closing)).nonzero(as_tuple=True)
        truth, times = tokens[rows, columns], draw_times(len(tokens), card.process, timesteps, backbone.device)[rows]
        if card.token_times:  # as the adaptive rule spreads them, for any α
            times = times * (1 - torch.rand(len(tokens), device=times.device)[rows] ** 2 * torch.rand_like(times))

        if card.process == "masked":
            hidden = torch.rand_like(times) < times
            hidden[0] = True
            rows, columns, truth = rows[hidden], columns[hidden], truth[hidden]
            tokens[rows, columns] = backbone.mask_id
            return cross_entropy(backbone.logits(tokens, attention, rows, columns), truth)
        if card.process == "uniform":
            noisy = redrawn(truth, times, self._allowed)
            logits = backbone.timed_logits(tokens, attention, rows, columns, backbone.embeddings[noisy], times)
            return cross_entropy(uniform.likelihood(logits, noisy, 1 - times, len(self._allowed)), truth)
        inputs = noisy_embeddings(truth, times, backbone.embeddings)
        if torch.rand(()) < 0.5:  # self-conditioning
            with (
                torch.no_grad(),
                torch.autocast(
                    tokens.device.type, enabled=torch.is_autocast_enabled(tokens.device.type), cache_enabled=False
                ),
            ):
                first = backbone.timed_logits(tokens, attention, rows, columns, inputs, times)
                belief = tta.soft_embeddings(first, backbone.embeddings)
            inputs = (inputs + belief) / 2
        return cross_entropy(backbone.timed_logits(tokens, attention, rows, columns, inputs, times), truth)


def _noisy_places(attention: Tensor, opening: int, closing: int) -> Tensor:
    """Choose the positions to denoise, at least one a row. The others are given, as a prompt or as fixed words."""
    ordinals = attention.cumsum(dim=1) - 1 - opening
    sizes = attention.sum(dim=1, keepdim=True) - opening - closing
    kind, amount, chosen = torch.rand(3, len(attention), 1, device=attention.device)
    prompt = (kind < _PROMPTED) & (ordinals < (amount * sizes).long())
    scattered = (kind > 1 - _GAPPED) & (torch.rand_like(ordinals, dtype=torch.float32) < amount)
    given = prompt | (scattered & (ordinals != (chosen * sizes).long()))
    return attention & (ordinals >= 0) & (ordinals < sizes) & ~given
