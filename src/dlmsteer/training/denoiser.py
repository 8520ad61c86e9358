"""Training a masked, simplex or uniform denoiser. Step reduction is the same loss on fewer timesteps."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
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

_VALIDATION_BATCHES = 8
_PROMPT_SHARE, _SCATTERED_SHARE = 0.25, 0.1  # of examples: with a clean start, and with scattered clean tokens
_TELLING_SHARE = 0.9  # of simplex examples, at the times where noise half hides a token. The rest span all times
_SPECIAL = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "mask", "unk")}  # ids 0 to 4
_CONTEXT_LENGTH = 512  # of a new encoder


def train_denoiser(
    examples: Iterable[Example], folder: Path, plan: DenoiserPlan, device: str | None, observer: Observer
) -> None:
    """Train a denoiser, or resume training it, and save it in `folder` as a stock masked LM with more config."""
    parts = split(examples, {"held out": plan.held_out, "train": 1 - plan.held_out}, plan.seed)
    if not parts["train"]:
        raise InputError("No text is left to train on. Add texts, or lower --held-out.")
    loop = Loop(plan, folder, device, parts["train"])
    base = _starting_model(plan, [example.text for example in parts["train"]])
    longest = min(plan.max_length, base.window - sum(map(len, base.vocabulary.frame)))
    train = _windows(parts["train"], base.vocabulary, plan.join, longest)
    held_out = _windows(parts["held out"], base.vocabulary, plan.join, longest)
    lengths = [len(window) for window in train]
    base_has_token_times = isinstance(base, Denoiser) and base.card.token_times
    card = Card(
        process=plan.process or base.process,
        timesteps=plan.timesteps[-1],
        token_times=base_has_token_times if plan.token_times is None else plan.token_times,
        lengths=np.bincount(lengths).tolist(),
    )
    setattr(base.module.config, KEY, asdict(card))
    objective = _Objective(Denoiser(base.module.to(loop.device), base.vocabulary), train, plan.timesteps)
    validate = partial(objective.validate, held_out, plan)
    observer = observer if loop.is_main else Observer()
    observer.log(f"{base.module.num_parameters():,} parameters, {sum(lengths):,} tokens. {validate()}")
    loop.run(objective, lengths, observer, from_scratch=plan.base == SCRATCH, report=validate)
    observer.log(f"Finished. {validate()}")
    loop.finish(base.module, base.vocabulary.tokenizer)


def _starting_model(plan: DenoiserPlan, texts: Sequence[str]) -> MaskedLM:
    """Make a new encoder for the texts, or load the plan's base if it suits. A plan with no process reduces steps."""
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
    """Join 1 to `join` texts of a label at a time, and cut them into windows of at most `longest` tokens."""
    by_label = defaultdict(list)
    for example in examples:
        by_label[example.label].append(example.text)
    rng = random.Random(0)
    texts = []
    for waiting in by_label.values():
        while waiting:
            count = min(len(waiting), rng.randint(1, join))
            texts.append(" ".join(waiting.pop() for _ in range(count)))
    rng.shuffle(texts)
    encoded = vocabulary.encode_all(texts)
    return [ids[start : start + longest] for ids in encoded for start in range(0, len(ids), longest)]


class _Objective(torch.nn.Module):
    """Cross-entropy of recovering noised tokens. Some are given clean, so that it learns prompts and gaps too."""

    def __init__(self, backbone: Denoiser, windows: Sequence[list[int]], timesteps: Sequence[int]) -> None:
        super().__init__()
        self.module = backbone.module
        self._backbone = backbone
        self._windows = windows
        self._timesteps = timesteps
        self._allowed = backbone.bans.isfinite().nonzero()[:, 0]  # the tokens that uniform noise draws from

    def forward(self, numbers: Sequence[int], progress: float) -> Tensor:
        timesteps = self._timesteps[int(progress * len(self._timesteps))]  # each T has an equal share of the run
        return self._loss([self._windows[number] for number in numbers], timesteps)

    @torch.no_grad()
    def validate(self, held_out: Sequence[list[int]], plan: DenoiserPlan) -> str:
        """Return the validation loss, under the same noise every time, and two samples."""
        was_training = self.training
        self.eval()
        torch.manual_seed(0)
        batches = [held_out[start : start + plan.batch_size] for start in range(0, len(held_out), plan.batch_size)]
        losses = [float(self._loss(batch, plan.timesteps[-1])) for batch in batches[:_VALIDATION_BATCHES]]
        sampler = Generation(Runner(self._backbone), GenerateOptions(steps=16, max_new_tokens=24))
        events = sampler.run([Request("", sample=sample) for sample in range(2)])
        samples = [repr(event.text) for event in events if event.result]
        self.train(was_training)
        return (f"Validation loss {np.mean(losses):.3f}. " if losses else "") + f"Samples: {', '.join(samples)}"

    def _loss(self, windows: Sequence[list[int]], timesteps: int) -> Tensor:
        """Noise each window at a random time, by the model's process, and return the loss of recovering its tokens."""
        backbone = self._backbone
        process = backbone.card.process
        opening, closing = backbone.vocabulary.frame
        tokens = padded([[*opening, *window, *closing] for window in windows], -1).to(backbone.device)
        attention = tokens >= 0  # [sequences, length]
        tokens = tokens.clamp(min=0)
        # From here on, `rows`, `positions`, `truth` and `times` have one entry for each noisy token.
        rows, positions = _noisy_positions(attention, len(opening), len(closing)).nonzero(as_tuple=True)
        truth = tokens[rows, positions]
        times = draw_times(len(tokens), process, timesteps, backbone.device)[rows]
        if backbone.card.token_times:  # lower each token's time, as TTA-Diffusion's adaptive allocation does for any α
            spread = torch.rand(len(tokens), device=times.device)[rows] ** 2
            times = times * (1 - spread * torch.rand_like(times))

        if process == "masked":
            is_masked = torch.rand_like(times) < times
            is_masked[0] = True  # so that the batch has a loss
            masks = rows[is_masked], positions[is_masked]
            tokens[masks] = backbone.mask_id
            return cross_entropy(backbone.logits(tokens, attention, *masks), truth[is_masked])
        predict = partial(backbone.timed_logits, tokens, attention, rows, positions)
        if process == "uniform":
            noisy = redrawn(truth, times, self._allowed)
            logits = predict(backbone.embeddings[noisy], times)
            return cross_entropy(uniform.likelihood(logits, noisy, 1 - times, len(self._allowed)), truth)
        inputs = noisy_embeddings(truth, times, backbone.embeddings)
        if torch.rand(()) < 0.5:  # self-conditioning: the model also reads its own first prediction
            is_autocast = torch.is_autocast_enabled(tokens.device.type)
            # Weights that autocast cached in this pass would get no gradient in the next.
            with torch.no_grad(), torch.autocast(tokens.device.type, enabled=is_autocast, cache_enabled=False):
                first_prediction = tta.soft_embeddings(predict(inputs, times), backbone.embeddings)
            inputs = (inputs + first_prediction) / 2
        return cross_entropy(predict(inputs, times), truth)


def _noisy_positions(attention: Tensor, opening: int, closing: int) -> Tensor:
    """Choose the positions to denoise [sequences, length], at least one a sequence. The others are given clean.

    Some sequences are given a random share of their text as a prompt, and some as scattered words. `opening` and
    `closing` count the special tokens around each text.
    """
    offsets = attention.cumsum(dim=1) - 1 - opening  # within the text
    sizes = attention.sum(dim=1, keepdim=True) - opening - closing
    kind, given_share, noisy_place = torch.rand(3, len(attention), 1, device=attention.device)
    prompt = (kind < _PROMPT_SHARE) & (offsets < (given_share * sizes).long())
    scattered = (kind > 1 - _SCATTERED_SHARE) & (torch.rand_like(offsets, dtype=torch.float32) < given_share)
    given = prompt | (scattered & (offsets != (noisy_place * sizes).long()))  # one position is never given
    return attention & (offsets >= 0) & (offsets < sizes) & ~given


# Each process's forward noise, at the times that training draws


def draw_times(count: int, process: str, timesteps: int, device: torch.device) -> Tensor:
    """Return t/T for each of `count` texts, with t a whole number from 1 to T."""
    times = torch.rand(count, device=device)
    if process == "simplex":
        low, high = TELLING_TIMES
        times = torch.where(torch.rand_like(times) < _TELLING_SHARE, low + (high - low) * times, times)
    return (times * timesteps).ceil().clamp(min=1) / timesteps


def noisy_embeddings(tokens: Tensor, times: Tensor, embeddings: Tensor) -> Tensor:
    """Return softmax(x_t) · E for simplex noise on `tokens` [positions], as [positions, hidden]."""
    noise = torch.randn(len(tokens), len(embeddings), device=tokens.device)
    return tta.soft_embeddings(tta.add_noise(tokens, times, noise), embeddings)


def redrawn(tokens: Tensor, times: Tensor, choices: Tensor) -> Tensor:
    """Replace each token, with probability t/T, by one of the `choices`: any token, or just the mask."""
    drawn = choices[torch.randint(len(choices), tokens.shape, device=tokens.device)]
    return torch.where(torch.rand(tokens.shape, device=tokens.device) < times, drawn, tokens)


# A new small encoder, and a vocabulary of its own


def new_tokenizer(texts: Sequence[str], size: int) -> Any:
    """Learn byte-pair merges over the texts' own characters. With `size` 0, every character is a token."""
    backend = Tokenizer(models.BPE(unk_token=_SPECIAL["unk_token"]))
    if all(text == text.lower() for text in texts):  # else a prompt's capitals would be unknown
        backend.normalizer = normalizers.Lowercase()
    scheme = "always" if any(" " in text for text in texts) else "never"  # whether a text starts as if after a space
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[*_SPECIAL.values()], show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=_CONTEXT_LENGTH, **_SPECIAL)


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
        max_position_embeddings=max(_CONTEXT_LENGTH, plan.max_length + 2),
        initializer_range=plan.width**-0.5,  # the stock 0.02 suits a wide model, and stalls a narrow one
        classifier_pooling="mean",
        pad_token_id=tokenizer.pad_token_id,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_token_id),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_token_id),
        **more,
    )
