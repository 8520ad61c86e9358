"""Write checked rewrites and their baseline for `blind`, and time them."""

import csv
import random
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import transformers
import typer

import dlmsteer
from benchmarks.common import (
    TEXTS,
    Corpora,
    Folder,
    Row,
    Tune,
    new_app,
    read_jsonl,
    read_lines,
    seconds,
    write_jsonl,
)
from dlmsteer.attributes.style import builtin_styles
from dlmsteer.defaults import DRAFTER
from dlmsteer.models.hardware import pick_device, pick_dtype
from dlmsteer.options import RewriteOptions
from dlmsteer.steering.attribute import resolve_steering
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.rewrite import checks, prompts
from dlmsteer.tasks.rewrite.drafters import ChatDrafter
from dlmsteer.tasks.rewrite.exact_checks import check_copied
from dlmsteer.tasks.rewrite.loop import PassageState, rewrite_all
from dlmsteer.tasks.rewrite.passages import protected_phrases, shown
from dlmsteer.tasks.rewrite.prompts import Reader

app = new_app(__doc__)

# Each job's sources

JOBS = ("soften", "simplify", "clean", "flip", "letter", "playful")
OPPOSITE = {"positive": "negative", "negative": "positive"}
# The jobs whose style is given only in words: the file of sources, the style to report on, and the one to tune on.
DESCRIBED = {
    "letter": ("casual.txt", "a formal business letter", "an official, professional notice"),
    "playful": ("stiff.txt", "a friendly, playful message", "a relaxed, chatty note to a friend"),
}
Jobs = Annotated[list[str] | None, typer.Argument(help=f"Default: {', '.join(JOBS)}. Also: messages.")]


class Source(NamedTuple):
    text: str
    steer: str  # as for --steer. "prompt:=WORDS" is the same as --style WORDS


def texts_file(name: str, tune: bool) -> Path:
    """Return a file of model-written texts, or its twin for tuning."""
    path = TEXTS / name
    return path.with_stem(f"{path.stem}_tune") if tune else path


def sample_of(rows: list[Row], tune: bool) -> list[Row]:
    """Shuffle a corpus, and return 120 rows. Rows 0 to 59 and 120 to 239 have been tuned on, so no report has them."""
    random.Random(0).shuffle(rows)
    return rows[120:240] if tune else rows[60:120] + rows[240:300]


def sources(job: str, corpora: Path, tune: bool = False) -> list[Source]:
    """Return a job's sources to report on, or its others, to tune and fit on."""
    if job == "soften":
        return [Source(text, "politeness=polite") for text in read_lines(texts_file("curt.txt", tune))]
    if job == "messages":
        return [Source(row["text"], "politeness=polite") for row in read_jsonl(texts_file("messages.jsonl", tune))]
    if job == "simplify":
        if tune:  # ASSET is for measuring only
            rows = [row for row in read_jsonl(corpora / "cefr_sentences.jsonl") if row["label"] >= "B1"]
        else:
            rows = read_jsonl(corpora / "asset_valid.jsonl")
        return [Source(row["text"], "reading-level=elementary") for row in sample_of(rows, tune)]
    if job == "clean":
        with (corpora / "paradetox.tsv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        return [Source(row["toxic"], "toxicity=non-toxic") for row in sample_of(rows, tune)]
    if job == "flip":
        rows = read_jsonl(corpora / "yelp_sentences.jsonl")
        return [Source(row["text"], f"sentiment={OPPOSITE[row['label']]}") for row in sample_of(rows, tune)]
    if job in DESCRIBED:
        name, reported, tuned = DESCRIBED[job]
        return [Source(text, f"prompt:={tuned if tune else reported}") for text in read_lines(texts_file(name, tune))]
    raise typer.BadParameter(f"No job is called {job!r}.")


def write_outputs(path: Path, rows: Sequence[Source], outputs: Sequence[Row]) -> None:
    """Write a file for `blind`."""
    pairs = zip(rows, outputs, strict=True)
    write_jsonl(path, [{"input": row.text, "steer": row.steer, **output} for row, output in pairs])


# The parts of `rewrite`

WHOLE = 1000  # pieces in a passage, so that each source is one
ENOUGH = 0.7  # the probability at which a first draft gets no second


class Workbench:
    """Runs the drafters and checks of `rewrite` one at a time, which the public API cannot, on the default models."""

    def __init__(self) -> None:
        self.model = dlmsteer.load()
        self.task = self.model._task(RewriteOptions())
        self.checker = self.task.checker
        self.steering = {}

    def state(self, text: str, steer: str, index: int = 0) -> PassageState:
        request = Request(text, resolve_steering(steer, self.model._vocabulary, self.steering), index=index)
        return PassageState(self.checker.splitter.passages(text, WHOLE)[0], self.checker.target(request), request)

    def drafts(
        self,
        rows: list[Source],
        drafter: str | None = None,
        steered: bool = False,
        temperature: float = 0.0,
        second: bool = False,
    ) -> list[Row]:
        """Return each row's `output` and `log_prob`. A `second` try is made only where the first is not enough."""
        states = [self.state(row.text, row.steer, index) for index, row in enumerate(rows)]
        if not steered:
            for state in states:
                state.target = replace(state.target, steering=())
        chat = self.checker.chat("drafter", drafter)
        first = ChatDrafter(chat, range(1), temperature)
        if not second:
            return run_drafter(first(states), states)
        list(rewrite_all(states, [first], self.checker, ENOUGH))
        pending = [state for state in states if not (state.best and state.best.verdict.probability >= ENOUGH)]
        return run_drafter(replace(first, numbers=range(1, 2))(pending), states)

    def edits(self, rows: list[Source]) -> list[Row]:
        """Return each row's `output` from editing in place."""
        states = [self.state(row.text, row.steer) for row in rows]
        editor = self.task.drafters[-1]
        return run_drafter(editor(states), states)

    def measure(self, source: str, steer: str, text: str | None) -> Row:
        """Return whether a rewrite passes the exact check, and the other checks' scores. With no text, the source's."""
        state = self.state(source, steer)
        reader = Reader(self.checker.reader)
        if text in (None, source, state.source):
            pairs = [checks.Pair("", state.source, state.target)]
            return {"exact": True, "scores": {"style": rounded_scores(checks.check_style(reader, pairs))}}
        pairs = [checks.Pair(state.source, text, state.target, protected_phrases(state.passage.pieces))]
        by_check = {
            "style": rounded_scores(checks.check_style(reader, pairs)),
            "meaning": rounded_scores(checks.check_meaning(reader, self.checker.verifier, pairs)),
            "wording": rounded_scores(checks.check_wording(reader, pairs)),
        }
        return {"exact": check_copied(pairs)[0].probability == 1, "scores": by_check}


def rounded_scores(verdicts: Sequence[Any]) -> dict[str, float]:
    return {name: round(score, 2) for name, score in verdicts[0].scores.items()}


def run_drafter(drafting: Generator[Any, None, Any], states: list[PassageState]) -> list[Row]:
    """Run a drafter's generator to its end, and return each passage's output."""
    try:
        while True:
            next(drafting)
    except StopIteration as end:
        drafts = {state: {"output": shown(draft.pieces), "log_prob": draft.log_prob} for state, draft in end.value}
    return [drafts.get(state, {"output": None}) for state in states]


# Checked rewrites, and the drafter alone


@app.command()
def ours(corpora: Corpora, folder: Folder, jobs: Jobs = None, rows: int = 60, tune: Tune = False) -> None:
    """Write FOLDER/ours.JOB.jsonl with `rewrite`, as it comes."""
    model = dlmsteer.load(lazy=True)
    for job in jobs or JOBS:
        table = [source._asdict() for source in sources(job, corpora, tune)[:rows]]
        rewrite_table(model, table, output=folder / f"ours.{job}.jsonl", trace=True)


def rewrite_table(model: dlmsteer.Model, table: list[Row], **options: Any) -> None:
    model.rewrite(table, steer=lambda index, _: table[index]["steer"], **options)


@app.command()
def prompted(corpora: Corpora, folder: Folder, jobs: Jobs = None, rows: int = 60, tune: Tune = False) -> None:
    """Write FOLDER/prompted.JOB.jsonl with the drafter alone: greedy, with no steering and no checks."""
    bench = Workbench()
    for job in jobs or JOBS:
        path = folder / f"prompted.{job}.jsonl"
        if not path.exists():
            chosen = sources(job, corpora, tune)[:rows]
            write_outputs(path, chosen, bench.drafts(chosen))


@app.command()
def speed(corpora: Corpora, rows: int = 20) -> None:
    """Time checked rewrites against one greedy draft of each in stock transformers, with all models loaded."""
    model = dlmsteer.load()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DRAFTER, padding_side="left")
    stock = transformers.AutoModelForCausalLM.from_pretrained(DRAFTER, dtype=pick_dtype(None, pick_device("cpu")))

    def stock_drafts(texts: list[str], steer: str, with_examples: bool) -> None:
        chats = [drafting_chat(text, steer, with_examples) for text in texts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        stock.generate(**inputs, do_sample=False, max_new_tokens=96)

    totals = {"rewrite": 0.0, "stock": 0.0, "stock with no examples": 0.0}
    for job in ("soften", "simplify", "clean"):
        *chosen, spare = sources(job, corpora)[: rows + 1]
        texts = [source.text for source in chosen]
        model.rewrite(spare.text, steer=spare.steer)  # warm up
        totals["rewrite"] += seconds(model.rewrite, texts, steer=spare.steer)
        totals["stock"] += seconds(stock_drafts, texts, spare.steer, with_examples=True)
        totals["stock with no examples"] += seconds(stock_drafts, texts, spare.steer, with_examples=False)
    for name, total in totals.items():
        print(f"{name}: {total:.0f} s")


def drafting_chat(text: str, steer: str, with_examples: bool) -> list[dict[str, str]]:
    """Return the messages that our drafter gets for a built-in class."""
    attribute, _, label = steer.partition("=")
    history, request = prompts.drafting([builtin_styles(attribute)[label]], text)
    turns = history if with_examples else history[:1]
    return [{"role": role, "content": content} for role, content in [*turns, ("user", request)]]
