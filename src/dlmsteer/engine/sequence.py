"""The state of one sequence, which is one output that is being written.

The state is plain lists on the host, so shapes are known without asking the device. A step first works out each
sequence's `Step` and changes nothing. Only then are the steps applied, so a failed pass can be tried again.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.engine.jobs import FIXED, Commit, Draft, Frame, Job, Odds, Update
from dlmsteer.engine.sampling import derive, log_probs, sample_tokens, sequence_key, uniform
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Tokens
from dlmsteer.models.kernels.tensors import download, padded, upload
from dlmsteer.steering.base import TokenContext, View
from dlmsteer.steering.combined import Controls

NAN_ERROR = "The model's logits are NaN. Try --dtype float32."


class Sample(NamedTuple):
    """A token that was sampled at a position."""

    position: int
    token: int
    steered: float  # the token's log-probability, untempered
    unsteered: float  # the same without the logit bias


@dataclass(frozen=True)
class Step:
    """What one step has decided for one sequence."""

    samples: Sequence[Sample] = ()
    odds: Mapping[int, Odds] = field(default_factory=dict)  # by position
    error: str | None = None
    frame: Frame | None = None
    times: Sequence[float] = ()  # each position's t_i/T, if the step allocated them
    memory: Any = None  # what else the process hands on to the sequence's next step


Stepper = Callable[[Sequence[Any]], Mapping[Any, Step]]  # works out the next step of many sequences


class Schedulable(ABC):
    """What the scheduler knows of a sequence."""

    backbone: Backbone
    size: int  # its tokens
    done: bool = False

    @property
    def held(self) -> int:
        """The tokens for which it needs memory of its own."""
        return self.size

    @property
    @abstractmethod
    def cost(self) -> int:
        """The tokens that its next step puts through the model."""

    @property
    @abstractmethod
    def stepper(self) -> Stepper:
        """The function that works out its next step, together with all sequences that name the same one.

        It may leave some of them out, which are then offered again.
        """

    @abstractmethod
    def apply(self, step: Step) -> Update: ...


class SequenceState(Schedulable):
    revises = True  # whether a written token may still change

    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        self.backbone = backbone
        self.job = job
        self.wants_frames = frames
        self.tokens = list(job.canvas.tokens)
        self.size = len(self.tokens)
        self.times: Sequence[float] = [job.config.time_start] * self.size  # t_i/T, if its process allocates them
        self.steps = 0
        self.ordinals = {position: ordinal for ordinal, position in enumerate(job.editable)}
        # A guide reads the output, and the words around it that are not instructions.
        whole = job.config.guide_on == "whole"
        self._is_text = [
            block != FIXED or (whole and position >= job.start and token not in backbone.vocabulary.added)
            for position, (token, block) in enumerate(zip(self.tokens, job.canvas.blocks, strict=True))
        ]
        self._seed()

    def _seed(self) -> None:
        """Derive each position's random key. They count from the output's start, so the prompt changes no noise."""
        self.key = sequence_key(self.job.seed)
        editable = torch.tensor(self.job.canvas.blocks) != FIXED
        self.keys = derive(self.key, editable.cumsum(dim=0))  # [length]

    def fork(self, branch: int) -> Self:
        """Return a copy that goes on with noise of its own. The original must not be in the scheduler."""
        forked = copy.copy(self)
        forked.job = replace(self.job, seed=(*self.job.seed, -1, branch))
        forked.tokens = self.tokens.copy()
        forked._seed()
        return forked

    @property
    def draft(self) -> Draft:
        return [self.tokens[position] for position in self.job.editable]

    def end(self, tokens: Tokens) -> int:
        """Return the position of the first stop token that was written, or else the length."""
        stops = self.backbone.stop_ids
        return next((position for position in self.job.editable if tokens[position] in stops), self.size)

    def allows(self, token: int, context: TokenContext) -> bool:
        return self.job.controls.allows(token, context) and self.job.allows(token, context)

    def controls_at(self, counter: int) -> Controls:
        """Return the controls of one step. Where guides take turns, `counter` seeds the choice of one."""
        controls = self.job.controls
        return controls.acting(float(uniform(derive(~self.key, counter)))) if controls.turns else controls

    def apply(self, step: Step) -> Update:
        """Write a step's tokens, and prepare for the next step."""
        commits = []
        for position, token, steered, unsteered in sorted(step.samples):
            if self.tokens[position] != token:
                self.tokens[position] = token
                commit = Commit(
                    step=self.steps,
                    position=self.ordinals[position],
                    token=self.backbone.token_texts[token],
                    probability=math.exp(steered),
                    boost=steered - unsteered,
                )
                commits.append(commit)
        self.steps += 1
        self.done = step.error is not None or not self._advance(step)
        return Update(
            draft=self.draft,
            commits=tuple(commits),
            odds={self.ordinals[position]: odds for position, odds in step.odds.items()},
            frame=step.frame,
            settled=self.done or not self.revises,
            done=self.done,
            error=step.error,
        )

    @abstractmethod
    def _advance(self, step: Step) -> bool:
        """Prepare for the next step, once the tokens of `step` are written. Return False if there is none."""


S = TypeVar("S", bound=Schedulable)


def grouped(sequences: Sequence[S], key: Callable[[S], Hashable]) -> list[list[S]]:
    groups = defaultdict(list)
    for sequence in sequences:
        groups[key(sequence)].append(sequence)
    return list(groups.values())


def view_of(
    sequences: Sequence[SequenceState],
    positions: Sequence[Sequence[int]],
    progress: Sequence[float],
    texts: Sequence[Tokens] | None = None,
) -> View:
    """Pad the sequences into the tensors that controls read. `texts` stands in for the sequences' own tokens."""
    backbone = sequences[0].backbone
    texts = texts or [sequence.tokens for sequence in sequences]
    tokens = padded([[-1 if token is None else token for token in text] for text in texts], -1)  # [sequences, length]
    known = tokens >= 0
    editable = padded([sequence.job.canvas.blocks for sequence in sequences], FIXED) != FIXED
    is_text = padded([sequence._is_text for sequence in sequences], 0).bool()
    ends = torch.tensor([sequence.end(text) for sequence, text in zip(sequences, texts, strict=True)])
    is_before_end = torch.arange(tokens.shape[1]) < ends[:, None]
    on_host = View(
        tokens=tokens.masked_fill(~known, backbone.mask_id),
        written=known & editable,
        readable=known & is_text & is_before_end,
        progress=torch.tensor(progress, dtype=torch.float32),
        owners=torch.tensor([owner for owner, group in enumerate(positions) for _ in group], dtype=torch.long),
        positions=torch.tensor([position for group in positions for position in group], dtype=torch.long),
        variants=torch.tensor([sequence.job.variant for sequence in sequences]),
    )
    return View(*(upload(tensor, backbone.device) for tensor in on_host))


# Checking sampled tokens against a sequence's constraints, such as bans, and sampling again where one is refused.

NO_TOKEN_ERROR = "The bans leave no token to write. Ban fewer words."
_PATIENCE = 64  # refusals after which it pays to ask whether any token at all is allowed


class Distribution(NamedTuple):
    """What a token was sampled from. The logits are [vocab], on the device."""

    steered: Tensor
    unsteered: Tensor
    key: Tensor


def enforce_constraints(
    sequence: SequenceState, samples: Sequence[Sample], distribution: Callable[[int], Distribution], config: Config
) -> Step:
    """Return the step that writes the `samples`, with each refused one replaced from the `distribution` of its number.

    They are checked one by one, so that each is seen beside the earlier ones.
    """
    if any(math.isnan(sample.steered) for sample in samples):
        return Step(error=NAN_ERROR)
    text = sequence.tokens.copy()
    for sample in samples:
        text[sample.position] = None
    accepted = []
    for number, sample in enumerate(samples):
        context = TokenContext(
            before=text[: sample.position],
            after=text[sample.position + 1 :],
            written=sequence.ordinals[sample.position],
            probability=math.exp(sample.unsteered),
        )
        kept: Sample | None = sample
        if not sequence.allows(sample.token, context):
            kept = _resample(sequence, sample, distribution(number), context, config)
        if kept is None:
            return Step(error=NO_TOKEN_ERROR)
        text[kept.position] = kept.token
        accepted.append(kept)
    return Step(accepted)


def _resample(
    sequence: SequenceState, refused: Sample, distribution: Distribution, context: TokenContext, config: Config
) -> Sample | None:
    """Sample with the same noise, and without the tokens refused so far, until one is allowed or none is left."""
    probabilities = distribution.unsteered.softmax(dim=0).cpu()

    def allows(token: int) -> bool:
        return sequence.allows(token, context._replace(probability=float(probabilities[token])))

    steered = distribution.steered[None].clone()  # [1, vocab]
    unsteered = distribution.unsteered[None].clone()
    token = refused.token
    for refusals in count(1):
        steered[0, token] = -torch.inf
        unsteered[0, token] = -torch.inf  # so that the two still differ by the bias alone
        if refusals == _PATIENCE:
            remaining = steered[0].isfinite().nonzero()[:, 0].tolist()
            if not any(map(allows, remaining)):
                break
        sampled = sample_tokens(steered, config, distribution.key[None])
        [token], [with_bias], [without] = download(sampled, log_probs(steered, sampled), log_probs(unsteered, sampled))
        if math.isnan(with_bias):  # every logit is -inf
            break
        if allows(token):
            return Sample(refused.position, token, with_bias, without)
    return None
