"""DiffusionGemma under `dlmsteer.load`. transformers' own loop denoises a canvas, as one step of our scheduler."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from dlmsteer.config import Config
from dlmsteer.engine.jobs import Job
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.sampling import derive_keys
from dlmsteer.engine.sequence import NAN_ERROR, NO_TOKEN_ERROR, Sample, SequenceState, Step, Stepper
from dlmsteer.errors import InputError, warn
from dlmsteer.integrations.attaching import Processor, showing_canvas, transformers_host
from dlmsteer.integrations.steerer import REFUSED, Steerer, Text, is_hard_constraint
from dlmsteer.models.families.diffusion_gemma import DiffusionGemma
from dlmsteer.options import Options
from dlmsteer.steering.base import Steering, TokenContext
from dlmsteer.steering.combined import Controls

_OURS_ONLY = ("top_k", "top_p", "order", "eos_last", "threshold", "int8", "trace", "critic", "scorer")


def check_own_loop(name: str, options: Options) -> None:
    """Refuse the options of our sampler, which the model's own loop would ignore."""
    harmless = ["top_p"] if options.given.get("top_p") == 1 else []  # it cuts nothing, and clients send it unasked
    ignored = [option for option in _OURS_ONLY if getattr(options, option, None) and option not in harmless]
    options.refuse(tuple(ignored), f"{name} has its own sampler")
    if "temperature" in options.given:  # clients send one unasked, so it is no mistake
        warn(f"{name} follows its own schedule of temperatures, so temperature has no effect.")


class AnyLoopRunner(Runner):
    """Runs a model in its own loop if it has one, and else in ours. So a copy can be given any other backbone."""

    def bind(self, steering: Sequence[Steering], config: Config) -> Controls:
        if self.backbone.has_own_loop and any(method.is_guide for method in steering):
            raise InputError(f"{self.backbone.vocabulary.name} cannot take a guide. Steer it with a score table.")
        return super().bind(steering, config)

    def sequence(self, job: Job) -> SequenceState:
        return CanvasSequence(self.backbone, job) if self.backbone.has_own_loop else super().sequence(job)


class CanvasSequence(SequenceState):
    """A sequence that grows in each step by a canvas, which is DiffusionGemma's word for one block of tokens."""

    backbone: DiffusionGemma
    revises = False
    generated: Sequence[int] = ()  # all that the model has written, with the thoughts and control tokens

    @property
    def stepper(self) -> Stepper:
        return _write_canvas

    def _advance(self, step: Step) -> bool:
        self.generated = step.memory
        # Thoughts are not shown, and so fill no position. They may take one block beyond the output's length.
        has_room = None in self.draft and len(self.generated) < len(self.draft) + self.backbone.block
        return has_room and self.end(self.tokens) == self.size


def _write_canvas(sequences: Sequence[CanvasSequence]) -> dict[CanvasSequence, Step]:
    """Denoise one sequence's next canvas. It runs alone, since the loop takes a batch's noise from one generator."""
    sequence = min(sequences, key=lambda sequence: sequence.steps)
    generated, logits = _generate(sequence)
    if logits.isnan().any():
        return {sequence: Step(error=NAN_ERROR)}
    if not _enforce_constraints(sequence, generated, logits):
        return {sequence: Step(error=NO_TOKEN_ERROR)}
    shown = zip(sequence.job.editable, sequence.backbone.shown(generated), strict=False)
    samples = [Sample(position, generated[index], log_prob=0.0, unsteered_log_prob=0.0) for position, index in shown]
    return {sequence: Step(samples, memory=generated)}


def _generate(sequence: CanvasSequence) -> tuple[list[int], Tensor]:
    """Call `generate` for one more canvas. Return the whole output, and its last step's logits [block, vocab]."""
    backbone = sequence.backbone
    job = sequence.job
    prompt = sequence.tokens[: job.editable[0]]
    too_soon_to_stop = job.config.min_new_tokens - len(sequence.generated)  # positions
    last_logits = torch.empty(0)

    def steer(text: Text, logits: Tensor, length: int | None) -> Tensor:
        nonlocal last_logits
        if too_soon_to_stop > 0:
            logits = logits.clone()
            logits[:, :too_soon_to_stop, sorted(backbone.stop_ids)] = REFUSED
        last_logits = Steerer(job.controls, backbone)(text, logits, length)
        return last_logits

    transformers_host(backbone.module)  # refuses a release that hides the canvas
    devices = [] if backbone.device.type == "cpu" else [backbone.device]
    with torch.random.fork_rng(devices, device_type=backbone.device.type), showing_canvas(backbone.module):
        torch.manual_seed(int(derive_keys(sequence.key, sequence.steps)))
        output = backbone.module.generate(
            torch.tensor([[*prompt, *sequence.generated]], device=backbone.device),
            logits_processor=LogitsProcessorList([Processor(steer, len(job.editable), start=len(prompt))]),
            max_new_tokens=backbone.block,
            return_dict_in_generate=False,
            **({"max_denoising_steps": job.config.steps} if job.config.steps else {}),
        )
    return output[0, len(prompt) :].tolist(), last_logits[0]


def _enforce_constraints(sequence: CanvasSequence, generated: list[int], logits: Tensor) -> bool:
    """Replace each new token that breaks a hard constraint by the next best. Return False if none is left.

    The loop checks only likely tokens. This checks again after each change, which may have completed another word.
    """
    if not any(map(is_hard_constraint, sequence.job.controls.members)):
        return True
    remaining = logits + sequence.backbone.bans  # [block, vocab]
    while (index := _first_refused(sequence, generated)) is not None:
        choices = remaining[index - len(sequence.generated)]
        choices[generated[index]] = -torch.inf
        if not choices.isfinite().any():
            return False
        generated[index] = int(choices.argmax())
    return True


def _first_refused(sequence: CanvasSequence, generated: list[int]) -> int | None:
    """Return the index of the first new token that breaks a hard constraint, in the text as it will be shown."""
    prompt = sequence.tokens[: sequence.job.editable[0]]
    shown = sequence.backbone.shown(generated)[: len(sequence.job.editable)]
    shown = list(takewhile(lambda index: generated[index] not in sequence.backbone.stop_ids, shown))
    text = [generated[index] for index in shown]
    for number, index in enumerate(shown):
        context = TokenContext(before=[*prompt, *text[:number]], after=text[number + 1 :], written=number)
        if index >= len(sequence.generated) and not sequence.job.controls.hard_constraints_allow(text[number], context):
            return index
    return None
