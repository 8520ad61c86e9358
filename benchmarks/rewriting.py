"""Write checked rewrites and their baseline for `blind`, and measure the checks."""

import csv
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import transformers
import typer
from sklearn.metrics import roc_auc_score

import dlmsteer
from benchmarks.common import (
    TEXTS,
    Corpora,
    Folder,
    Row,
    Tune,
    new_app,
    percentage,
    read_jsonl,
    read_lines,
    seconds,
    with_interval,
    write_jsonl,
)
from benchmarks.workbench import Workbench
from dlmsteer.attributes.style import builtin_styles
from dlmsteer.defaults import DRAFTER
from dlmsteer.models.hardware import pick_device, pick_dtype
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.checks import ALREADY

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
    """Write FOLDER/prompted.JOB.jsonl with the drafter alone."""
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


# The checks, against labels


def labelled_sources(tune: bool) -> dict[Source, bool]:
    """Return texts with a target, and whether each is on that target as it stands."""
    rows = [line.split("\t") for line in read_lines(texts_file("already.tsv", tune))]
    return {Source(text, steer): answer == "yes" for steer, answer, text in rows}


@app.command()
def already(tune: Tune = False) -> None:
    """Test which of 120 labelled sources `rewrite` would leave alone as `already` on target."""
    is_fine = labelled_sources(tune)
    rows = list(is_fine)
    results = dlmsteer.load(lazy=True).check([row.text for row in rows], steer=lambda index, _: rows[index].steer)
    called = [row for row, result in zip(rows, results, strict=True) if result.on_target >= ALREADY]
    print(f"{len(called)} of {len(rows)} are called already. Right: {percentage(is_fine[row] for row in called)}%.")
    print(f"Of the fine ones, {percentage(row in called for row in rows if is_fine[row])}% are.")
    for row in called:
        if not is_fine[row]:
            print(f"Wrongly: {row.text}")


@app.command()
def meaning(corpora: Corpora) -> None:
    """Hold the meaning check to two sets of people's ratings."""
    model = dlmsteer.load(lazy=True)
    rated = read_jsonl(corpora / "rewrites_rated.jsonl")
    clear = [row for row in rated if not 3 <= row["meaning_rating"] < 4]
    print_meaning_auc(model, "Pauli et al.", clear, [row["meaning_rating"] >= 4 for row in clear])
    plans = random.Random(0).sample(read_jsonl(corpora / "plans_rated.jsonl"), 120)[:60]
    print_meaning_auc(model, "Babakov et al.", plans, [row["label"] == "OK" for row in plans])


def print_meaning_auc(model: dlmsteer.Model, name: str, rows: list[Row], keeps_meaning: list[bool]) -> None:
    def any_style(sources: list[str], texts: list[str]) -> list[float]:
        """Pass every text. `check` needs a target or a check, and these pairs have no target."""
        return [1.0] * len(texts)

    def auc(pairs: Sequence[tuple[bool, float]]) -> float:
        truths, probabilities = zip(*pairs, strict=True)
        return roc_auc_score(truths, probabilities)

    results = model.check([row["rewrite"] for row in rows], sources=[row["source"] for row in rows], checks=any_style)
    pairs = [(truth, result.meaning) for truth, result in zip(keeps_meaning, results, strict=True)]
    print(f"{name}, n = {len(rows)}: AUC {with_interval(auc, pairs, digits=3)}")
