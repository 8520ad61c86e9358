"""Training a denoiser for any of the three processes. Step reduction is the same loss on fewer timesteps."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch import Tensor
from torch.nn.functional import cross_entropy

from dlmsteer.config import TELLING_TIMES
from dlmsteer.digests import digest
from dlmsteer.engine import uniform
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.io.corpus import Example, split
from dlmsteer.models.families.denoiser import KEY, Card, Denoiser
from dlmsteer.models.families.masked_lm import MaskedLM
from dlmsteer.models.kernels.tensors import padded
from dlmsteer.models.loading import load_backbone, load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options import GenerateOptions
from dlmsteer.steering import tta
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.continuing import Generation
from dlmsteer.training.loop import Loop, Observer
from dlmsteer.training.plans import SCRATCH, DenoiserPlan, Plan

# Each process's forward noise, at the times that training draws.

_TELLING_SHARE = 0.9  # of simplex examples; the rest span all times, so that any schedule can sample


def draw_times(count: int, process: str, timesteps: int, device: torch.device) -> Tensor:
    """Return t/T for each of `count` texts, with t a whole number from 1 to T."""
    times = torch.rand(count, device=device)
    if process == "simplex":
        low, high = TELLING_TIMES
        times = torch.where(torch.rand_like(times) < _TELLING_SHARE, low + (high - low) * times, times)
    return (times * timesteps).ceil().clamp(min=1) / timesteps


def noisy_embeddings(tokens: Tensor, times: Tensor, embeddings: Tensor) -> Tensor:
    """Return softmax(x_t) · E for simplex noise on `tokens` [places]."""
    noise = torch.randn(len(tokens), len(embeddings), device=tokens.device)
    return tta.soft_embeddings(tta.add_noise(tokens, times, noise), embeddings)


def redrawn(tokens: Tensor, times: Tensor, choices: Tensor) -> Tensor:
    """Replace each token, with probability t/T, by one of the `choices`: any token, or just the mask."""
    drawn = choices[torch.randint(len(choices), tokens.shape, device=tokens.device)]
    return torch.where(torch.rand(tokens.shape, device=tokens.device) < times, drawn, tokens)


# A new small encoder, and a vocabulary of its own.

_SPECIAL = {
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
    "unk_token": "[UNK]",
}
_WINDOW = 512


def new_tokenizer(texts: Sequence[str], size: int) -> Any:
    """Learn byte-pair merges over the texts' own characters. With `size` 0, every character is a token."""
    backend = Tokenizer(models.BPE(unk_token=_SPECIAL["unk_token"]))
    if all(text == text.lower() for text in texts):  # else a prompt's capitals would be unknown
        backend.normalizer = normalizers.Lowercase()
    scheme = "always" if any(" " in text for text in texts) else "never"
    words = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer, backend.decoder = words, decoders.Metaspace(prepend_scheme=scheme)
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[*_SPECIAL.values()], show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=_WINDOW, **_SPECIAL)


def new_config(tokenizer: Any, plan: Plan, **more: Any) -> Any:
    """Describe a ModernBERT whose every layer sees the whole text."""
    return transformers.ModernBertConfig(
        vocab_size=len(tokenizer),
        hidden_size=plan.width,
        intermediate_size=2 * plan.width,
        num_hidden_layers=plan.depth,
        num_attention_heads=plan.width // 32,
        layer_types=["full_attention"] * plan.depth,
        rope_parameters={
            kind: {"rope_type": "default", "rope_theta": 1000.0} for kind in ("full_attention", "sliding_attention")
        },
        max_position_embeddings=max(_WINDOW, plan.max_length + 2),
        initializer_range=plan.width**-0.5,  # the stock 0.02 suits a wide model, and stalls a narrow one
        classifier_pooling="mean",
        pad_token_id=tokenizer.pad_token_id,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_token_id),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_token_id),
        **more,
    )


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
