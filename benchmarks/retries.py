"""Compare ways of drafting again after the editor's first draft has failed its checks, for `blind`.

Each way gets the same number of further drafts, and the checks choose among those and the first.
"""

import random
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from benchmarks.common import Corpora, Folder, new_app
from benchmarks.sources import JOBS, rows_of, write_outputs
from benchmarks.workbench import Workbench
from dlmsteer.engine.jobs import FIXED, Canvas, Job
from dlmsteer.models import marks
from dlmsteer.models.families.rewriter import END, canvas_length
from dlmsteer.models.kernels.cache import Query
from dlmsteer.steering import tta
from dlmsteer.tasks.base import Trace
from dlmsteer.tasks.continuing import Generation
from dlmsteer.tasks.rewrite import checks
from dlmsteer.tasks.rewrite.exact_checks import figures
from dlmsteer.tasks.rewrite.loop import Candidate, PassageState, add_and_check, likeliest
from dlmsteer.tasks.rewrite.passages import join, shown, spliced

app = new_app(__doc__)

Tokens = list[int | None]  # of a draft, with None where it is masked again
Remask = Callable[[Workbench, PassageState, int], Tokens]  # takes the number of the try


def draft_tokens(bench: Workbench, state: PassageState) -> list[int]:
    return bench.task._rewriter.vocabulary.encode(f" {shown(state.candidates[0].pieces)}")


def doubts(bench: Workbench, state: PassageState) -> torch.Tensor:
    """Return each token's highest mark in the draft, of those for its style, its wording and its meaning."""
    editor = bench.task._rewriter.int8
    text = shown(state.candidates[0].pieces)
    length = len(draft_tokens(bench, state))
    topics = list(editor.head)

    def marks_of(reading: str, wanted: Sequence[str], tokens_after: int) -> torch.Tensor:
        tokens = marks.encode(reading, editor.vocabulary)
        end = len(tokens) - tokens_after
        marked = editor.marker.predict([Query(tokens, range(end - length, end), range(len(tokens)))])
        return marked[:, [topics.index(topic) for topic in wanted]].amax(dim=1)

    of_style = marks_of(marks.alone(text), [state.target.styles[0].topic], tokens_after=1)
    return of_style.maximum(marks_of(marks.beside(state.source, text, state.target.reverses), marks.COMPARISONS, 2))


def doubted_span(bench: Workbench, state: PassageState, number: int) -> Tokens:
    """Mask the few tokens around the one that the checks doubt most, and hold the rest. Later tries get more room."""
    worst = int(doubts(bench, state).argmax())
    tokens = draft_tokens(bench, state)
    start, end = max(0, worst - 1), min(len(tokens), worst + 2)
    return [*tokens[:start], *[None] * (end - start + number), *tokens[end:]]


def from_doubt(bench: Workbench, state: PassageState, number: int) -> Tokens:
    """Hold the draft up to just before the token that the checks doubt most, and mask all from there."""
    worst = int(doubts(bench, state).argmax())
    return [*draft_tokens(bench, state)[: max(0, worst - 1 - number)], *[None] * 1000]


def by_allocation(bench: Workbench, state: PassageState, number: int) -> Tokens:
    """Mask each token with the probability t_i/T of TTA-Diffusion, so that those which carry the style are held."""
    editor = bench.task._rewriter
    tokens = marks.encode(marks.alone(shown(state.candidates[0].pieces)), editor.vocabulary)
    inputs = editor.module.get_input_embeddings()(torch.tensor([tokens])).requires_grad_()
    log_odds = marks.log_odds_of_passing(editor.marker.module(inputs_embeds=inputs).logits)
    [gradient] = torch.autograd.grad(log_odds[0, list(editor.head).index(state.target.styles[0].topic)], inputs)
    norms = tta.token_importance(gradient[:, 1:-1])
    [g] = tta.normalise(norms, torch.ones_like(norms, dtype=torch.bool))
    rates = tta.adaptive(tta.PolicyInput(t=0.6, alpha=0.3, editable=g, place=g, importance=g, chance=g))
    rng = random.Random(number)
    return [None if rng.random() < rate else token for token, rate in zip(tokens[1:-1], rates, strict=True)]


def around_figures(bench: Workbench, state: PassageState, number: int) -> Tokens:
    """Hold the source's figures and protected spans where they stood, and mask all else. Later tries shift them."""
    encode = bench.task._rewriter.vocabulary.encode
    tokens: Tokens = [None] * 2 * number
    for piece in state.passage.pieces:
        spelling = encode(f" {piece.shown}" if piece.space or piece is state.passage.pieces[0] else piece.shown)
        tokens += spelling if piece.protected or figures(piece.shown) else [None] * len(spelling)
    return [*tokens, *[None] * 1000]


REMASKS: dict[str, Remask] = {
    "span": doubted_span,
    "rest": from_doubt,
    "allocation": by_allocation,
    "figures": around_figures,
}


def refilled(bench: Workbench, states: Sequence[PassageState], remask: Remask, tries: int) -> list:
    """Lay each draft on the canvas with some masks, and fill those from left to right."""
    sampler = bench.task._diffusion
    writer = Generation(sampler.runner, sampler.options.replace(temperature=0.7), sampler.backbone.rounding)
    editor = writer.backbone
    _, closing = editor.frame(chat=True)
    asked = [(state, number) for state in states for number in range(tries)]
    jobs = []
    for state, number in asked:
        prompt = editor.vocabulary.encode_chat(state.source, state.target.styles[0].taught_name)
        room = canvas_length(len(prompt))
        tokens = [*prompt, *[*remask(bench, state, number), *[*editor.stop_ids] * room][:room], *closing]
        counts = accumulate(token is None for token in tokens)
        blocks = [count - 1 if token is None else FIXED for token, count in zip(tokens, counts, strict=True)]
        controls = writer.runner.bind([], writer.config)
        jobs.append(Job(Canvas(tokens, blocks, [0] * len(tokens)), writer.config, controls, (len(jobs),), len(prompt)))
    jobs_with_masks = [number for number, job in enumerate(jobs) if job.editable]
    traces = {number: Trace() for number in jobs_with_masks}
    for index, update in writer.runner.run([jobs[number] for number in jobs_with_masks]):
        traces[jobs_with_masks[index]].add(update)

    drafts = []
    for number, trace in traces.items():
        job = jobs[number]
        state, _ = asked[number]
        written = dict(zip(job.editable, trace.draft, strict=True))
        tokens = [written.get(position, token) for position, token in enumerate(job.canvas.tokens)][
            job.start : -len(closing)
        ]
        text = editor.vocabulary.decode([token for token in tokens if token is not None]).partition(END)[0]
        drafts.append((state, Candidate(spliced(state.passage.pieces, text.strip()), "draft")))
    return drafts


@app.command(no_args_is_help=True)
def main(corpora: Corpora, folder: Folder, rows: int = 40, tries: int = 2) -> None:
    """Write FOLDER/WAY.retry.jsonl, with each way's choice for the tuning rows whose first draft is not `reached`."""
    bench = Workbench(drafter="diffusion")
    sources = [source for job in JOBS for source in rows_of(job, corpora, tune=True, count=rows)]
    states = bench.states(sources)
    add_and_check(bench.drafts(states, range(1)), bench.checker)
    failed = [state for state in states if state.candidates and not state.has_reached(checks.REACHED)]
    for way in ["none", "fresh", *REMASKS]:
        start = time.process_time()
        if way != "none":
            drafts = (
                bench.drafts(failed, range(1, 1 + tries))
                if way == "fresh"
                else refilled(bench, failed, REMASKS[way], tries)
            )
            add_and_check(drafts, bench.checker)
        print(f"{way}: {(time.process_time() - start) / len(failed):.2f} processor seconds a row", flush=True)
        chosen = [likeliest(state.candidates) for state in failed]
        outputs = [{"output": join(draft.pieces)} for draft in chosen]
        write_outputs(folder / f"{way}.retry.jsonl", [sources[state.request.index] for state in failed], outputs)
        for state in failed:
            del state.candidates[1:]
