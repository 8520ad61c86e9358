"""The state of one sequence, which is one output that is being written, and the constraints on its tokens.

The state is plain lists on the host, so shapes are known without asking the device. A step first works out each
sequence's `Step` and changes nothing. Only then are the steps applied, so a failed pass can be tried again.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.engine.jobs import FIXED, Commit, Draft, Frame, Job, LogProbs, Update
from dlmsteer.engine.sampling import derive_keys, log_probs, sample_tokens, sequence_key, uniform
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Tokens
from dlmsteer.models.kernels.tensors import padded, upload
from dlmsteer.steering.base import TokenContext, View
from dlmsteer.steering.combined import Controls
from dlmsteer.steering.grammar_cursor import Cursor

NAN_ERROR = "The model's logits are NaN. Try --dtype float32."
NO_TOKEN_ERROR = "The bans leave no token to write. Ban fewer words."
_REFUSALS_BEFORE_SCAN = 64  # then it pays to ask whether any token at all is allowed


class Sample(NamedTuple):
    """A token that was sampled at a position."""

    position: int
    token: int
    log_prob: float  # under steering, before temperature
    unsteered_log_prob: float  # the same without the logit bias


@dataclass(frozen=True)
class Step:
    """What one step has decided for one sequence."""

    samples: Sequence[Sample] = ()
    logprobs: Mapping[int, LogProbs] = field(default_factory=dict)  # by position
    error: str | None = None
    frame: Frame | None = None
    times: Sequence[float] = ()  # each position's t_i/T, if the step allocated them
    memory: Any = None  # what else the process hands on to the sequence's next step


Stepper = Callable[[Sequence[Any]], Mapping[Any, Step]]  # works out the next step of many sequences


class Schedulable(ABC):
    """What the scheduler knows of a sequence."""

    backbone: Backbone
    size: int  # its tokens
    number: int = 0  # by which its caller knows it

    @property
    def cached_tokens(self) -> int:
        """How many tokens it keeps in the KV cache, besides a shared prefix."""
        return self.size

    @property
    def cost(self) -> int:
        """How many tokens its next step puts through the model."""
        return self.size

    @property
    @abstractmethod
    def stepper(self) -> Stepper:
        """The function that works out its next step, together with all sequences that name the same one.

        It may leave some of them out, which are then offered again.
        """

    @abstractmethod
    def apply(self, step: Step) -> Update:
        """Take on what a step has decided, and report the new state."""


class SequenceState(Schedulable):
    """A job's tokens and random keys. Each process has a subclass."""

    revises = True  # whether a written token may still change
    wants_frames = False  # whether its steps are to be described for a trace

    def __init__(self, backbone: Backbone, job: Job) -> None:
        self.backbone = backbone
        self.job = job
        self.tokens = list(job.canvas.tokens)
        self.size = len(self.tokens)
        self.times: Sequence[float] = [job.config.time_start] * self.size  # t_i/T, if its process allocates them
        self.steps = 0  # taken so far
        self.draft_indexes = {position: index for index, position in enumerate(job.editable)}
        # A guide reads the output, and the words around it that are not instructions.
        reads_from = job.start if job.config.guide_on == "whole" else self.size
        self.is_text = [
            position in self.draft_indexes or (position >= reads_from and token not in backbone.vocabulary.added)
            for position, token in enumerate(self.tokens)
        ]
        # The positions' random keys count from the output's start, so that the prompt's length changes no noise.
        self.key = sequence_key(job.seed)
        is_editable = torch.tensor(job.canvas.blocks) != FIXED
        self.keys = derive_keys(self.key, is_editable.cumsum(dim=0))  # [length]

    @property
    def draft(self) -> Draft:
        """The output so far: the tokens at the editable positions, with None for a mask."""
        return [self.tokens[position] for position in self.job.editable]

    def end(self, tokens: Tokens) -> int:
        """Return the position of the first stop token that was written, or else the length."""
        stops = self.backbone.stop_ids
        return next((position for position in self.job.editable if tokens[position] in stops), self.size)

    def allows(self, token: int, context: TokenContext) -> bool:
        """Say whether a sampled token meets the constraints of the steering and of the task."""
        return self.job.controls.allows(token, context) and self.job.allows(token, context)

    @property
    def progress(self) -> float:
        """How far it has come, from 0 to 1."""
        return 0.0

    def controls_at(self, counter: int) -> Controls:
        """Return the steering of its next step. Where a step uses one guide at random, `counter` seeds the draw."""
        controls = self.job.controls
        if controls.following:
            controls = controls.following(self.progress)
        if not controls.turns:
            return controls
        chance = float(uniform(derive_keys(~self.key, counter)))
        return controls.turns[int(chance * len(controls.turns))]

    def apply(self, step: Step) -> Update:
        """Write a step's tokens, and prepare for the next step."""
        commits = []
        for position, token, log_prob, unsteered_log_prob in sorted(step.samples):
            if self.tokens[position] != token:
                self.tokens[position] = token
                commit = Commit(
                    step=self.steps,
                    position=self.draft_indexes[position],
                    token=self.backbone.token_texts[token],
                    probability=math.exp(log_prob),
                    boost=log_prob - unsteered_log_prob,
                )
                commits.append(commit)
        self.steps += 1
        done = step.error is not None or not self._advance(step)
        return Update(
            draft=self.draft,
            commits=tuple(commits),
            logprobs={self.draft_indexes[position]: entry for position, entry in step.logprobs.items()},
            frame=step.frame,
            settled=done or not self.revises,
            done=done,
            error=step.error,
        )

    @abstractmethod
    def _advance(self, step: Step) -> bool:
        """Prepare for the next step, once the tokens of `step` are written. Return False if there is none."""


S = TypeVar("S", bound=Schedulable)


def grouped(sequences: Sequence[S], key: Callable[[S], Hashable]) -> list[list[S]]:
    """Split sequences into lists that have the same key."""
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
    """Return the tensors that steering reads, for each sequence's predicted `positions`. `texts` replace its tokens."""
    backbone = sequences[0].backbone
    texts = texts or [sequence.tokens for sequence in sequences]
    tokens = padded([[-1 if token is None else token for token in text] for text in texts], -1)  # [sequences, length]
    known = tokens >= 0
    editable = padded([sequence.job.canvas.blocks for sequence in sequences], FIXED) != FIXED
    is_text = padded([sequence.is_text for sequence in sequences], 0).bool()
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


class Distribution(NamedTuple):
    """What a token was sampled from. The logits are [vocab], on the device."""

    steered: Tensor
    unsteered: Tensor
    key: Tensor  # the position's random key, which fixes its noise


def enforce_constraints(
    sequence: SequenceState, samples: Sequence[Sample], distribution: Callable[[int], Distribution], config: Config
) -> Step:
    """Return the step that writes the `samples`, after sampling again wherever a constraint refuses one.

    They are checked one by one, so that each is seen beside the earlier ones. `distribution(i)` is that of sample i.
    """
    if any(math.isnan(sample.log_prob) for sample in samples):
        return Step(error=NAN_ERROR)
    text = sequence.tokens.copy()
    for sample in samples:
        text[sample.position] = None
    accepted = []
    for number, sample in enumerate(samples):
        context = TokenContext(
            before=text[: sample.position],
            after=text[sample.position + 1 :],
            written=sequence.draft_indexes[sample.position],
            probability=math.exp(sample.unsteered_log_prob),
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
        if refusals == _REFUSALS_BEFORE_SCAN:
            remaining = steered[0].isfinite().nonzero()[:, 0].tolist()
            if not any(map(allows, remaining)):
                break
        sampled = sample_tokens(steered, config, distribution.key[None])
        token = int(sampled)
        log_prob = float(log_probs(steered, sampled))
        if math.isnan(log_prob):  # every logit is -inf
            break
        if allows(token):
            return Sample(refused.position, token, log_prob, float(log_probs(unsteered, sampled)))
    return None


class GrammarState:
    """How far a sequence has come in its grammar, which can only say what may follow a text.

    So masks are filled from the left. The tokens that the grammar forces after a sampled one, such as the next key of
    a schema, are written in the same step (jump-forward decoding).
    """

    def __init__(self, job: Job, cursor: Cursor) -> None:
        self.job = job
        self.cursor = cursor
        self.leading = self._forced(self.cursor.take_forced(at_start=True), start=0)  # reported with the first step

    @property
    def next_position(self) -> int:
        return self.job.editable[self.cursor.length]

    def allows(self, token: int, context: TokenContext) -> bool:
        """Check a token against the constraints: all in a string of free prose, none in a JSON key, else only bans."""
        cursor = self.cursor
        if cursor.is_end(token):
            return True
        if cursor.overruns(token):
            return False
        if cursor.is_in_prose and not cursor.closes(token):
            return self.job.controls.allows(token, context) and self.job.allows(token, context)
        if cursor.is_in_key:
            return True
        word = [token, *cursor.rest_of_word(token)]  # the grammar may force the rest of a banned word
        for offset, part in enumerate(word):
            part_context = TokenContext([*context.before, *word[:offset]], [], context.written + offset)
            if not self.job.controls.hard_constraints_allow(part, part_context):
                return False
        return True

    def with_forced_tokens(self, step: Step) -> Step:
        """Move past a step's one sampled token, and return the step with the forced tokens added."""
        [sample] = step.samples
        index = self.cursor.length
        self.cursor.take(sample.token)
        forced = self.cursor.take_forced()
        room = len(self.job.editable)
        if self.cursor.length + (not self.cursor.is_over) > room:
            return Step(
                error=f"The output was not complete after {room:,} tokens. Allow more new tokens, or ask for less."
            )
        samples = self.leading
        self.leading = []
        if not self.cursor.is_end(sample.token):
            samples = [*samples, sample, *self._forced(forced, start=index + 1)]
        logprobs = {}
        if self.job.top_logprobs is not None:
            for position, token, _, _ in samples:
                certain = LogProbs(token, 0.0, top=((token, 0.0),) if self.job.top_logprobs else ())
                logprobs[position] = step.logprobs.get(position, certain)
        return replace(step, samples=samples, logprobs=logprobs)

    def _forced(self, tokens: Sequence[int], start: int) -> list[Sample]:
        """Return `tokens` as samples of probability 1, from index `start` of the draft on."""
        return [Sample(self.job.editable[index], token, 0.0, 0.0) for index, token in enumerate(tokens, start)]
