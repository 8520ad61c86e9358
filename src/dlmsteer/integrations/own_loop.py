"""Sequences for a model that transformers' own loop runs. To our scheduler, a whole canvas is one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from dlmsteer.config import Config
from dlmsteer.engine.jobs import Job
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.sampling import derive
from dlmsteer.engine.sequence import NAN_ERROR, NO_TOKEN_ERROR, Sample, SequenceState, Step, Stepper
from dlmsteer.errors import InputError, warn
from dlmsteer.integrations import in_transformers
from dlmsteer.integrations.steerer import REFUSED, Steerer, Text, acts_on_logits, overrides
from dlmsteer.models.families.diffusion_gemma import DiffusionGemma
from dlmsteer.options import Options
from dlmsteer.steering.base import Steering, TokenContext
from dlmsteer.steering.combined import Controls

_OURS_ONLY = ("top_k", "top_p", "order", "eos_last", "threshold", "int8", "trace", "critic", "scorer")


def check_own_loop(name: str, options: Options) -> None:
    idle = {"top_p"} if options.given.get("top_p") == 1 else set()  # it cuts nothing, and clients send it unasked
    ours = (each for each in _OURS_ONLY if getattr(options, each, None) and each not in idle)
    options.refuse(tuple(ours), f"{name} has its own sampler")
    if "temperature" in options.given:  # clients send one unasked, so it is no mistake
        warn(f"{name} follows its own schedule of temperatures, so temperature has no effect.")


class AnyLoopRunner(Runner):
    """It goes by its backbone, so that a copy of it can run a drafter of either kind."""

    def bind(self, steering: Sequence[Steering], config: Config) -> Controls:
        if self.backbone.has_own_loop and any(each.is_guide for each in steering):
            raise InputError(f"{self.backbone.vocabulary.name} cannot take a guide. Steer it with a score table.")
        return super().bind(steering, config)

    def sequence(self, job: Job) -> SequenceState:
        return CanvasSequence(self.backbone, job) if self.backbone.has_own_loop else super().sequence(job)


class CanvasSequence(SequenceState):
    backbone: DiffusionGemma
    revises = False
    said: Sequence[int] = ()  # all that the model has written, with what is not shown

    @property
    def cost(self) -> int:
        return self.size

    @property
    def stepper(self) -> Stepper:
        return _write_canvas

    def _advance(self, step: Step) -> bool:
        self.said = step.memory
        has_room = None in self.draft and len(self.said) < len(self.draft) + self.backbone.block
        return has_room and self.end(self.tokens) == self.size


def _write_canvas(sequences: Sequence[CanvasSequence]) -> dict[CanvasSequence, Step]:
    """Run one sequence through a canvas. It runs alone, since the loop takes a batch's noise from one generator."""
    sequence = min(sequences, key=lambda sequence: sequence.steps)
    backbone, job, device = sequence.backbone, sequence.job, sequence.backbone.device
    prompt, steer = sequence.tokens[: job.editable[0]], _Steer(sequence)
    steps = {"max_denoising_steps": job.config.steps} if job.config.steps else {}
    in_transformers.host_of(backbone.module)
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        in_transformers.showing_canvas(backbone.module),
    ):
        torch.manual_seed(int(derive(sequence.key, sequence.steps)))
        output = backbone.module.generate(
            torch.tensor([[*prompt, *sequence.said]], device=device),
            logits_processor=LogitsProcessorList([in_transformers.Processor(steer, len(job.editable), len(prompt))]),
            max_new_tokens=backbone.block,
            return_dict_in_generate=False,
            **steps,
        )
    if steer.last.isnan().any():
        return {sequence: Step(error=NAN_ERROR)}
    said = output[0, len(prompt) :].tolist()
    if not _enforce_bans(sequence, said, steer.last):
        return {sequence: Step(error=NO_TOKEN_ERROR)}
    shown = zip(job.editable, backbone.shown(said), strict=False)
    return {sequence: Step([Sample(position, said[place], 0.0, 0.0) for position, place in shown], memory=said)}


@dataclass
class _Steer:
    sequence: CanvasSequence
    last: Tensor = field(init=False)  # the latest step's steered logits [block, vocab]

    def __call__(self, text: Text, logits: Tensor, length: int | None) -> Tensor:
        backbone, job = self.sequence.backbone, self.sequence.job
        if (too_soon := job.config.min_new_tokens - len(self.sequence.said)) > 0:
            logits = logits.clone()
            logits[:, :too_soon, sorted(backbone.stop_ids)] = REFUSED
        if acts_on_logits(job.controls.members):
            logits = Steerer(job.controls, backbone)(text, logits, length)
        self.last = logits[0]
        return logits


def _enforce_bans(sequence: CanvasSequence, said: list[int], logits: Tensor) -> bool:
    """The loop asks the vetoes only about likely tokens. Put the next best in the place of one that slipped through.

    They read the text as it will be shown, and again after each change, which may have completed another word.
    """
    strict = [each for each in sequence.job.controls.members if not each.limited and overrides(each, "allows")]
    backbone, prompt, start = sequence.backbone, sequence.tokens[: sequence.job.editable[0]], len(sequence.said)

    def first_refused() -> int | None:
        places = backbone.shown(said)[: len(sequence.job.editable)]
        places = list(takewhile(lambda place: said[place] not in backbone.stop_ids, places))
        text = [said[place] for place in places]
        for number, place in enumerate(places):
            context = TokenContext([*prompt, *text[:number]], text[number + 1 :], number)
            if place >= start and not all(each.allows(text[number], context) for each in strict):
                return place
        return None

    left = logits + backbone.bans
    while strict and (place := first_refused()) is not None:
        left[place - start, said[place]] = -torch.inf
        if not left[place - start].isfinite().any():
            return False
        said[place] = int(left[place - start].argmax())
    return True
