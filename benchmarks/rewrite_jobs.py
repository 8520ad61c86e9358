"""The sources of the rewriting benchmarks. Each job has rows to report on, and others to tune and fit on."""

import csv
import json
import random
from pathlib import Path
from typing import NamedTuple

from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED
from dlmsteer.io.corpus import read_corpus, split

TEXTS = Path(__file__).parent / "texts"
JOBS = ("soften", "simplify", "clean", "flip", "letter", "playful")
# The styles that are given only in words: to report on, and to tune on.
DESCRIBED = {
    "letter": ("casual", "a formal business letter", "an official, professional notice"),
    "playful": ("stiff", "a friendly, playful message", "a relaxed, chatty note to a friend"),
}


class Source(NamedTuple):
    text: str
    steer: str  # as for --steer. "prompt:=WORDS" is the same as --style WORDS
    references: tuple[str, ...] = ()
    is_on_target: bool = False


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def sources(job, corpora, tune=False):
    def some(rows, count=120):
        """The first 60 rows and the second `count` have been tuned on."""
        random.Random(0).shuffle(rows)
        return rows[count : 2 * count] if tune else [*rows[60:count], *rows[2 * count :]][:count]

    def lines(name, suffix="txt"):
        return (TEXTS / f"{name}{'_tune' * tune}.{suffix}").read_text(encoding="utf-8").splitlines()

    if job == "simplify" and tune:  # ASSET is for measuring only
        rows = [row for row in read_lines(corpora / "cefr_sentences.jsonl") if row["label"] >= "B1"]
        return [Source(row["text"], "reading-level=elementary") for row in some(rows)]
    if job == "simplify":
        rows = some(read_lines(corpora / "asset_valid.jsonl"))
        return [Source(row["text"], "reading-level=elementary", tuple(row["references"])) for row in rows]
    if job == "paragraphs":
        articles = split(read_corpus(corpora / "onestopenglish.jsonl", group_column="article"), SPLIT, SPLIT_SEED)
        texts = [each.text for each in articles["test"] if each.label == "advanced"]
        paragraphs = [line for text in texts for line in text.splitlines() if 40 <= len(line.split()) <= 80]
        return [Source(text, "reading-level=elementary") for text in some(paragraphs, 30)]
    if job == "soften":
        return [Source(text, "politeness=polite") for text in lines("curt")]
    if job == "clean":
        with (corpora / "paradetox.tsv").open(encoding="utf-8", newline="") as file:
            return [
                Source(row["toxic"], "toxicity=non-toxic") for row in some(list(csv.DictReader(file, delimiter="\t")))
            ]
    if job == "already":
        rows = (line.split("\t") for line in lines("already", "tsv"))
        return [Source(text, steer, is_on_target=answer == "yes") for steer, answer, text in rows]
    if job == "messages":
        rows = map(json.loads, lines("messages", "jsonl"))
        return [Source(row["text"], "politeness=polite", is_on_target=row["fine"]) for row in rows]
    if job in DESCRIBED:
        name, *descriptions = DESCRIBED[job]
        return [Source(text, f"prompt:={descriptions[tune]}") for text in lines(name)]
    opposite = {"positive": "negative", "negative": "positive"}
    rows = some(read_lines(corpora / "yelp_sentences.jsonl"))
    return [Source(row["text"], f"sentiment={opposite[row['label']]}") for row in rows]
