"""The sources of each rewriting job: those to report on, and others to tune on."""

import csv
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.common import TEXTS, Row, read_jsonl, read_lines, write_jsonl
from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED
from dlmsteer.io.corpus import Example, read_corpus, split

JOBS = ("soften", "simplify", "clean", "flip", "formal")
CLASSES = {  # the jobs that paraphrase, and the classes that --table steers them toward
    "politeness": ("polite", "neutral", "impolite"),
    "reading-level": ("elementary", "intermediate", "advanced"),
}
TAUGHT = {  # the jobs for a rewriter that was taught one new style, and how the reader is told of it
    "we-voice": 'direct and warm, in the active voice, with "we" for the business and "you" for the reader',
    "telegraphic": "a terse log note, with articles, pleasantries and filler left out, and abbreviations allowed",
}
PARAPHRASE = "paraphrase=a paraphrase in any style: the same thing in other words"
MODEL_WRITTEN = {  # a job's file of sources, and their target
    "soften": ("curt.txt", "politeness=polite"),
    "simplify": ("stiff.txt", "reading-level=elementary"),
    "clean": ("rude.txt", "toxicity=non-toxic"),
    "formal": ("casual.txt", "formality=formal"),
    "politeness": ("requests.txt", PARAPHRASE),
    "reading-level": ("news.txt", PARAPHRASE),
}
OTHER_CLASSES = {  # the jobs for classes that are seldom asked for: whose sources they take, and the target
    "neutral": ("soften", "politeness=neutral"),
    "impolite": ("politeness", "politeness=impolite"),
    "toxic": ("politeness", "toxicity=toxic"),
    "informal": ("simplify", "formality=informal"),
    "intermediate": ("simplify", "reading-level=intermediate"),
    "advanced": ("reading-level", "reading-level=advanced"),
}
OPPOSITE = {"positive": "negative", "negative": "positive"}
# The jobs whose style is given only in words: the file of sources, the style to report on, and the one to tune on.
DESCRIBED = {
    "letter": ("casual.txt", "a formal business letter", "an official, professional notice"),
    "playful": ("stiff.txt", "a friendly, playful message", "a relaxed, chatty note to a friend"),
}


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


def write_outputs(path: Path, rows: Sequence[Source], outputs: Sequence[Row]) -> None:
    """Write a file for `blind`."""
    pairs = zip(rows, outputs, strict=True)
    write_jsonl(path, [{"input": row.text, "steer": row.steer, **output} for row, output in pairs])


def rows_of(job: str, corpora: Path, tune: bool, count: int) -> list[Source]:
    """Return sources that alternate between people's and a model's, so that any first part is half of each."""
    if job == "messages":
        return [Source(row["text"], "politeness=polite") for row in read_jsonl(texts_file("messages.jsonl", tune))]
    if job in OTHER_CLASSES:
        lender, steer = OTHER_CLASSES[job]
        return [Source(source.text, steer) for source in rows_of(lender, corpora, tune, count)]
    if job in DESCRIBED:
        name, reported, tuned = DESCRIBED[job]
        texts = read_lines(texts_file(name, tune))[:count]
        return [Source(text, f"prompt:={tuned if tune else reported}") for text in texts]
    if job not in (*JOBS, *CLASSES, *TAUGHT):
        raise typer.BadParameter(f"No job is called {job!r}.")
    by_people = written_by_people(job, corpora, tune)
    if job in CLASSES and tune:  # these have no model-written rows to tune on
        return by_people[:count]
    pairs = zip(by_people, written_by_a_model(job, tune), strict=False)
    return [source for pair in pairs for source in pair][:count]


def written_by_people(job: str, corpora: Path, tune: bool) -> list[Source]:
    if job in ("soften", "politeness", "telegraphic"):
        requests = held_out(corpora / "wikipedia_politeness.jsonl", tune)
        if job == "soften":
            return [Source(request.text, "politeness=polite") for request in requests if request.label == "impolite"]
        return [Source(request.text, PARAPHRASE if job == "politeness" else taught(job)) for request in requests]
    if job == "formal":
        rated = read_jsonl(corpora / "formality.jsonl")
        random.Random(0).shuffle(rated)
        part = rated[1000:2000] if tune else rated[:1000]
        return [Source(row["text"], "formality=formal") for row in part if row["score"] < -1]
    if job == "reading-level":
        articles = held_out(corpora / "onestopenglish.jsonl", tune, group_column="article")
        paragraphs = [paragraph for article in articles for paragraph in article.text.splitlines()]
        first_sentences = [paragraph.partition(". ")[0] + "." for paragraph in paragraphs if ". " in paragraph]
        random.Random(0).shuffle(first_sentences)
        return [Source(text, PARAPHRASE) for text in first_sentences if 15 <= len(text.split()) <= 30]
    if job == "we-voice":  # impersonal descriptions of restaurants
        descriptions = read_corpus(corpora / "e2e_test.csv", text_column="ref", label_column="mr")
        texts = sorted({description.text for description in descriptions})
        return [Source(text, taught(job)) for text in random.Random(0).sample(texts, 60)]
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
    rows = read_jsonl(corpora / "yelp_sentences.jsonl")
    return [Source(row["text"], f"sentiment={OPPOSITE[row['label']]}") for row in sample_of(rows, tune)]


def written_by_a_model(job: str, tune: bool) -> list[Source]:
    if job in TAUGHT:
        return [Source(text, taught(job)) for text in read_lines(TEXTS / f"{job}.txt")]
    if job == "flip":
        reviews = [line.split("\t") for line in read_lines(texts_file("reviews.tsv", tune))]
        return [Source(text, f"sentiment={OPPOSITE[label]}") for label, text in reviews]
    name, steer = MODEL_WRITTEN[job]
    return [Source(text, steer) for text in read_lines(texts_file(name, tune))]


def held_out(corpus: Path, tune: bool, **options: str) -> list[Example]:
    """Return the part of a corpus that recipes test on, or tune on."""
    return split(read_corpus(corpus, **options), SPLIT, SPLIT_SEED)["tune" if tune else "test"]


def taught(job: str) -> str:
    return f"taught={TAUGHT[job]}"
