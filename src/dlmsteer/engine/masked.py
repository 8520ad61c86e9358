"""Block-wise masked diffusion, as in DLM-SWAI §3.3 and LLaDA. `step` is the body of the sampling loop.

Tensors have a row for each masked position of each sequence's active block, with the sequences end to end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlmsteer.engine.jobs import Job, Update
from dlmsteer.engine.sampling import (
    confidence_of,
    derive_keys,
    log_probs,
    plan_commits,
    sample_tokens,
    top_k_per_sequence,
    top_log_probs,
    uniform,
)
from dlmsteer.engine.sequence import (
    Distribution,
    GrammarState,
    Sample,
    SequenceState,
    Step,
    Stepper,
    enforce_constraints,
    grouped,
    view_of,
)
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Companion, Query, Slot
from dlmsteer.models.kernels.tensors import download, upload
from dlmsteer.steering.base import Reference, TokenContext, View
from dlmsteer.steering.combined import Controls

_LOWEST = -1e30  # below any confidence, but above the -inf that pads a ranking


def step(sequences: Sequence[MaskedSequence]) -> dict[MaskedSequence, Step]:
    """Take one denoising step. Sequences that are steered differently still share the forward pass."""
    groups = grouped(sequences, lambda sequence: (sequence.controls, sequence.job.config))
    batches = [_Batch(group) for group in groups]
    outputs = forward(batches)  # 1. z, [positions, vocab] for each batch
    proposals = []
    for batch, logits in zip(batches, outputs, strict=True):
        unsteered, steered = steer(batch, logits)  # 2. z̃ = z + b
        chosen = rank_by_confidence(batch, steered)  # 3. the positions with the highest γ = max softmax(z̃)
        proposals.append(sample(batch, unsteered, steered, chosen))  # 4. tokens from softmax(z̃ / T)
    return commit(proposals)  # 5. fix those tokens, and leave the rest masked


def forward(batches: Sequence[_Batch]) -> Sequence[Tensor]:
    """Run the model once, and return each batch's logits [positions, vocab]."""
    queries = [sequence.query() for batch in batches for sequence in batch.sequences]
    logits = batches[0].backbone.predict(queries)
    return logits.split([len(batch.positions) for batch in batches])


def steer(batch: _Batch, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits without and with the steering bias. Both rule out the tokens that may not be written."""
    _rule_out(batch, logits)
    steered = batch.controls.apply_bias(batch.view, logits)
    unsteered = batch.controls.unsteered.apply_bias(batch.view, logits)
    return unsteered, steered


def rank_by_confidence(batch: _Batch, steered: Tensor) -> Tensor:
    """Return the rows of each sequence's most confident positions, as many as it commits in this step."""
    if batch.commits_all:
        return torch.arange(len(steered), device=steered.device)
    confidence = confidence_of(steered, batch.config.order, batch.keys)  # [positions]
    if batch.config.eos_last:
        confidence = confidence.masked_fill(batch.is_stop(steered.argmax(dim=1)), _LOWEST)
    lengths = [len(sequence.masked) for sequence in batch.sequences]
    quotas = [sequence.quotas[0] for sequence in batch.sequences]
    return top_k_per_sequence(confidence, lengths, quotas)


def sample(batch: _Batch, unsteered: Tensor, steered: Tensor, chosen: Tensor) -> _Proposal:
    """Sample a token in each `chosen` row.

    The paper samples everywhere and then ranks. Confidence does not depend on the sample, so the result is the same.
    """
    rows = slice(None) if batch.commits_all else chosen  # a slice makes no copy
    rescored = batch.controls.rescore(batch.view.at(chosen), steered[rows])  # [chosen, vocab]
    tokens = sample_tokens(rescored, batch.config, batch.keys[chosen])
    sampled = [chosen, tokens, log_probs(rescored, tokens), log_probs(unsteered[rows], tokens)]
    has_threshold = batch.config.threshold and not batch.commits_all
    confident = _over_threshold(batch, unsteered, steered) if has_threshold else []
    return _Proposal(batch, unsteered, steered, rescored, sampled, confident)


def commit(proposals: Sequence[_Proposal]) -> dict[MaskedSequence, Step]:
    """Return what each sequence writes, after its constraints. This is the step's one read from the device."""
    downloaded = iter(download(*chain.from_iterable(proposal.sampled + proposal.confident for proposal in proposals)))
    steps = {}
    for proposal in proposals:
        sampled = [next(downloaded) for _ in proposal.sampled]
        confident = [next(downloaded) for _ in proposal.confident]
        for sequence, samples in _samples_by_sequence(proposal.batch, sampled, confident).items():
            steps[sequence] = _checked_step(sequence, samples, proposal, chosen=sampled[0])
    return steps


class _Batch:
    """Sequences that have the same steering and settings."""

    def __init__(self, sequences: Sequence[MaskedSequence]) -> None:
        self.sequences = sequences
        self.backbone = sequences[0].backbone
        self.controls = sequences[0].controls
        self.config = sequences[0].job.config
        self.positions = [(sequence, position) for sequence in sequences for position in sequence.masked]  # by row
        # With one mask in each sequence, as for a causal model, there is nothing to rank.
        self.commits_all = all(len(sequence.masked) == 1 and sequence.quotas[0] for sequence in sequences)

    @cached_property
    def view(self) -> View:
        masked = [sequence.masked for sequence in self.sequences]
        return view_of(self.sequences, masked, [sequence.progress for sequence in self.sequences])

    @cached_property
    def keys(self) -> Tensor:
        """Each position's random key [positions]."""
        keys = torch.cat([sequence.keys[sequence.masked] for sequence in self.sequences])
        return upload(keys, self.backbone.device)

    def is_stop(self, tokens: Tensor) -> Tensor:
        return (tokens[:, None] == _stop_ids(self.backbone)).any(dim=1)


class _Proposal(NamedTuple):
    """A batch's sampled tokens, while they are still on the device."""

    batch: _Batch
    unsteered: Tensor  # [positions, vocab]
    steered: Tensor  # [positions, vocab]
    rescored: Tensor  # [chosen, vocab], what the tokens were sampled from
    sampled: list[Tensor]  # each [chosen]: the rows, the tokens, and their steered and unsteered log-probabilities
    confident: list[Tensor]  # each [positions], from `_over_threshold`; empty with no threshold


def _rule_out(batch: _Batch, logits: Tensor) -> None:
    """Set `logits` [positions, vocab] to -inf at what a grammar forbids, or else at control tokens and early stops."""
    if batch.sequences[0].grammar:  # then every sequence has one, and one row, since it writes from the left
        for sequence, next_logits in zip(batch.sequences, logits, strict=True):
            assert sequence.grammar
            sequence.grammar.cursor.restrict(next_logits)
        return
    stops = _stop_ids(batch.backbone)
    too_early = torch.tensor([not sequence.may_stop(position) for sequence, position in batch.positions])
    logits += batch.backbone.bans
    logits[:, stops] = logits[:, stops].masked_fill(upload(too_early, logits.device)[:, None], -torch.inf)


def _stop_ids(backbone: Backbone) -> Tensor:
    return upload(torch.tensor(sorted(backbone.stop_ids), dtype=torch.long), backbone.device)


def _over_threshold(batch: _Batch, unsteered: Tensor, steered: Tensor) -> list[Tensor]:
    """Return whether each position's likeliest token passes the threshold, the token, and its log-probabilities.

    It must pass without the bias too, since a shared bias makes neighbours confident of the same word.
    """
    tokens = steered.argmax(dim=1)
    with_bias = log_probs(steered, tokens)
    without_bias = log_probs(unsteered, tokens)
    passes = with_bias.minimum(without_bias).exp() >= batch.config.threshold
    if batch.config.eos_last:
        passes &= ~batch.is_stop(tokens)
    return [passes, tokens, with_bias, without_bias]


def _samples_by_sequence(
    batch: _Batch, sampled: Sequence[list[Any]], confident: Sequence[list[Any]]
) -> dict[MaskedSequence, dict[int, Sample]]:
    """Return each sequence's samples by their row: those that were `sampled`, and the `confident` ones that passed.

    A confident token is left out if its row is sampled, or its sequence writes the same token elsewhere in this step.
    Positions are predicted independently, so two that are sure of one word are often rivals for a single use of it.
    """
    samples: dict[MaskedSequence, dict[int, Sample]] = {sequence: {} for sequence in batch.sequences}
    for row, token, log_prob, unsteered_log_prob in zip(*sampled, strict=True):
        sequence, position = batch.positions[row]
        samples[sequence][row] = Sample(position, token, log_prob, unsteered_log_prob)
    for row, (passes_threshold, token, log_prob, unsteered_log_prob) in enumerate(zip(*confident, strict=True)):
        sequence, position = batch.positions[row]
        taken = samples[sequence]
        if passes_threshold and row not in taken and all(other.token != token for other in taken.values()):
            taken[row] = Sample(position, token, log_prob, unsteered_log_prob)
    return samples


def _checked_step(sequence: MaskedSequence, samples: dict[int, Sample], proposal: _Proposal, chosen: list[int]) -> Step:
    """Enforce a sequence's constraints on its samples, and add the top log-probabilities if its job asks for them."""

    def distribution(number: int) -> Distribution:
        row = list(samples)[number]
        steered = proposal.rescored[chosen.index(row)] if row in chosen else proposal.steered[row]
        return Distribution(steered, proposal.unsteered[row], proposal.batch.keys[row])

    checked = enforce_constraints(sequence, list(samples.values()), distribution, proposal.batch.config)
    top = sequence.job.top_logprobs
    if top is None:
        return checked
    logprobs = {}
    for number, kept in enumerate(checked.samples):
        logprobs[kept.position] = top_log_probs(distribution(number).steered, kept.token, top)
    return replace(checked, logprobs=logprobs)


class MaskedSequence(SequenceState):
    """A sequence that is unmasked block by block.

    A position counts along the whole canvas. The model's input may leave out blocks that are still to come, and a
    column counts along that input.
    """

    revises = False

    def __init__(self, backbone: Backbone, job: Job) -> None:
        super().__init__(backbone, job)
        blocks = defaultdict(list)
        for position in job.editable:
            blocks[job.canvas.blocks[position]].append(position)
        self._blocks = list(blocks.values())
        self.plan = plan_commits([len(block) for block in self._blocks], job.config.steps)  # [block][step]
        self.slot: Slot | None = None  # its KV cache
        self._reference_slot: Slot | None = None  # that of the reference text that like:FILE runs beside it
        self._stale: set[int] | None = None  # the editable positions that were masks in the last pass; None: all are
        self._enter_block(0)
        self.grammar = GrammarState(job, job.cursor) if job.cursor else None
        if self.grammar:
            for forced in self.grammar.leading:  # the model sees them from the start
                self.tokens[forced.position] = forced.token
            self._write_next(self.grammar.next_position)

    @property
    def stepper(self) -> Stepper:
        return step

    def _enter_block(self, number: int) -> None:
        self._block_number = number
        visible = [position for position, block in enumerate(self.job.canvas.appears) if block <= number]
        self._begin(self._blocks[number], visible, self.plan[number])

    def _begin(self, block: list[int], visible: list[int], quotas: Sequence[int]) -> None:
        """Start to write the `block`, with the `visible` positions as input. Step i commits at least `quotas[i]`."""
        self._block = block
        self.quotas = quotas
        self.masked = self._in_window(block)  # the masks that the next step predicts
        self._visible = visible
        self._columns = {position: column for column, position in enumerate(visible)}
        self._to_compute = self._columns_to_compute(is_first_pass=True)

    def _in_window(self, masks: list[int]) -> list[int]:
        """Return those of a block's masks that a step chooses among. A mask after a written stop is never read."""
        window = self.job.config.mask_window
        if window is None:
            return masks
        end = self.end(self.tokens)
        quota = self.quotas[0] if self.quotas else 1  # under a grammar, steps are not planned ahead
        return [position for position in masks if position < end][: max(window, quota)]

    def _write_next(self, position: int) -> None:
        """Make the next step write just this position."""
        if position not in self._block:
            self._enter_block(next(number for number, block in enumerate(self._blocks) if position in block))
        self.masked = [position]
        self.quotas = [1]

    def allows(self, token: int, context: TokenContext) -> bool:
        return self.grammar.allows(token, context) if self.grammar else super().allows(token, context)

    def apply(self, step: Step) -> Update:
        if self.grammar and not step.error:
            for forced in self.grammar.leading:
                self.tokens[forced.position] = None  # so that they are reported as written in this step
            step = self.grammar.with_forced_tokens(step)
        return super().apply(step)

    def _advance(self, step: Step) -> bool:
        masks = [position for position in self.job.editable if self.tokens[position] is None]
        self._stale = {*masks, *(sample.position for sample in step.samples)}
        is_over = self.grammar.cursor.is_over if self.grammar else not masks or masks[0] > self.end(self.tokens)
        if is_over:
            return False
        if masks_of_block := [position for position in self._block if self.tokens[position] is None]:
            self.quotas = self.quotas[1:]
            self.masked = self._in_window(masks_of_block)
            self._to_compute = self._columns_to_compute(is_first_pass=False)
        else:
            self._enter_block(self._block_number + 1)
        if self.grammar:
            self._write_next(self.grammar.next_position)
        return True

    def _columns_to_compute(self, *, is_first_pass: bool) -> Sequence[int]:
        """Return the columns that the next pass computes. The others are read from the KV cache.

        A block's first pass computes everything, since a bidirectional model's keys depend on what follows. Its other
        passes compute the block. Under `refresh`, the first pass computes only what has changed and all from `refresh`
        columns before the block on, and the others only the tokens just written and the masks that they predict.
        """
        config = self.job.config
        everything = range(len(self._visible))
        if not config.cache or self._stale is None or (is_first_pass and not config.refresh):
            return everything
        changed = {self._columns[position] for position in self._stale if position in self._columns}
        block = {self._columns[position] for position in self._block}
        predicted = {self._columns[position] for position in self.masked}
        if is_first_pass:
            wanted = changed.union(everything[max(0, min(block) - config.refresh) :])
            if config.refresh_ahead is not None:
                wanted = {column for column in wanted if column <= max(block) + config.refresh_ahead}
        elif config.refresh:
            just_written = {column for column in block & changed if self.tokens[self._visible[column]] is not None}
            wanted = just_written | predicted
        else:
            wanted = block
        predicting = {max(0, column - self.backbone.shift) for column in predicted}  # Dream's logits are shifted by one
        return sorted(wanted | predicting)

    def _new_slot(self) -> Slot:
        return self.backbone.cache.slot(self.size)

    @property
    def cost(self) -> int:
        return len(self._to_compute) * (2 if self.job.controls.reference else 1)

    @property
    def cached_tokens(self) -> int:
        return self.size * (2 if self.job.controls.reference else 1)

    @property
    def written(self) -> int:
        return sum(token is not None for token in self.draft)

    @property
    def progress(self) -> float:
        return self.written / len(self.job.editable)

    @property
    def controls(self) -> Controls:
        return self.controls_at(self.written)

    def may_stop(self, position: int) -> bool:
        return self.draft_indexes[position] >= self.job.config.min_new_tokens

    def query(self) -> Query:
        """Return its input to the next forward pass."""
        if self.job.config.cache and not self.slot:
            self.slot = self._new_slot()
        visible = [self.tokens[position] for position in self._visible]
        tokens = [self.backbone.mask_id if token is None else token for token in visible]
        predicted = [self._columns[position] for position in self.masked]
        query = Query(tokens, predicted, self._to_compute, self.slot, self.controls.shifts)
        reference = self.controls.reference
        return replace(query, companion=self._companion(query, reference)) if reference else query

    def _companion(self, query: Query, reference: Reference) -> Companion:
        """Return the second input that steering such as like:FILE adds to the pass, with its own cache and noise."""
        if self.slot and not self._reference_slot:
            self._reference_slot = self._new_slot()
        output = [index for index, position in enumerate(self._visible) if self._is_output(position)]
        chances = uniform(derive_keys(self.key, -4 - torch.arange(len(output)))).tolist()  # -1 to -3 have other uses
        return reference(query, output, chances, self._reference_slot)

    def _is_output(self, position: int) -> bool:
        """Say whether a position is editable, or is one of the masks after the last block."""
        is_lookahead = position > self.job.editable[-1] and self.job.canvas.tokens[position] is None
        return position in self.draft_indexes or is_lookahead
