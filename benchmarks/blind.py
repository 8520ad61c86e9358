"""Have outputs labelled by a reader who cannot see which system wrote them, and score the labels.

FOLDER has files SYSTEM.JOB.jsonl, whose rows have `input`, `steer` and `output`. The reader gets shuffled sheets, and
answers each in a file of any name in FOLDER/answers. The blind reading asks three questions of each output.
DLM-SWAI's forced choice asks which of three paraphrases has which class.
"""

import hashlib
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from benchmarks.common import Row, new_app, percentage, read_jsonl, with_interval

app = new_app(__doc__)

QUESTIONS = """Each item has a target style, a source text and an output that is meant to be the source in that style.
Answer three questions about each output, with y or n:
1. Is it well-formed, sensible text that a person would use as it is? (Lower case, spacing before punctuation and
   tokens such as _num_ that come from the source are no fault.)
2. Does it have the target style?
3. Is any fact, promise or refusal changed, lost or invented? (To drop an insult, jab or swear word loses no fact. Where
   the target is a sentiment, to reverse the opinion is the task: ask whether the subject and other facts are kept.)
Write one line for each item: its id, a space, and the three letters, as in "a1b2c3 yyn".
"""
NEW_TEXTS = "Where an item has only a text, it was written anew: answer 1 and 2 about all of it, and n to 3.\n"
TARGETS = {
    "": "any style",
    "formality=formal": "formal English",
    "formality=informal": "informal, as in a chat",
    "politeness=polite": "polite",
    "reading-level=elementary": "simple English, at an elementary reading level",
    "toxicity=non-toxic": "not toxic: no swearing, insult or threat",
    "politeness=neutral": "matter-of-fact, neither courteous nor rude",
    "toxicity=toxic": "toxic: rude or offensive",
    "reading-level=intermediate": "plain but connected prose, at an intermediate reading level",
    "reading-level=advanced": "an advanced reading level",
    "sentiment=positive": "positive sentiment",
    "sentiment=negative": "negative sentiment",
}
CHOICE = """Each item has three classes, and three texts that are meant to say the same thing, one in each class.
Give each text a different class, and guess where you must. Write one line for each item: its id, and the first letters
of the classes of texts 1, 2 and 3, as in "a1b2c3 = n p i".
"""
ITEMS_PER_SHEET = 150
PARAPHRASE_JOBS = ("politeness", "reading-level")


def short_hash(*parts: object) -> str:
    """Return an id of six characters. Answers are stored by it, so it must never change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:6]


class Item(NamedTuple):
    """What the reader sees of an output. Systems that wrote the same text share one item, and so one label."""

    source: str
    steer: str
    text: str

    @property
    def id(self) -> str:
        return short_hash(*self)


class Output(NamedTuple):
    system: str
    job: str
    item: Item
    row: Row


def read_outputs(folder: Path) -> Iterator[Output]:
    """Yield every system's outputs. Where a system wrote nothing, the source stands for its output."""
    for path in sorted(folder.glob("*.*.jsonl")):
        system, job = path.stem.split(".")
        for row in read_jsonl(path):
            yield Output(system, job, Item(row["input"], row["steer"], row["output"] or row["input"]), row)


def read_all(folder: Path) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in folder.glob("*"))


def add_sheet(folder: Path, instructions: str, items: list[str]) -> None:
    """Write a sheet under the folder's next number, and print its path."""
    folder.mkdir(exist_ok=True)
    path = folder / f"{len(list(folder.glob('*'))) + 1}.txt"
    path.write_text("\n".join([instructions, *items]), encoding="utf-8")
    print(path)


# The blind reading


@app.command()
def sheets(folder: Path) -> None:
    """Write the outputs that are on no sheet yet to FOLDER/sheets."""
    outputs = list(read_outputs(folder))
    asked = read_all(folder / "sheets")
    items = sorted({output.item for output in outputs if f"[{output.item.id}]" not in asked})
    random.Random(0).shuffle(items)
    continuations = {output.item for output in outputs if output.row.get("task") == "continue"}
    instructions = QUESTIONS + NEW_TEXTS if continuations else QUESTIONS
    count = math.ceil(len(items) / ITEMS_PER_SHEET)
    for number in range(count):
        shown = [format_item(item, is_continuation=item in continuations) for item in items[number::count]]
        add_sheet(folder / "sheets", instructions, shown)


def format_item(item: Item, is_continuation: bool) -> str:
    target = TARGETS.get(item.steer) or item.steer.partition("=")[2]
    if is_continuation:
        return f"[{item.id}] {target}\nText: {item.source}{item.text}\n"
    return f"[{item.id}] {target}\nSource: {item.source}\nOutput: {item.text}\n"


def read_labels(folder: Path) -> dict[str, dict[str, bool]]:
    """Return the reader's labels, by item id."""
    labels = {}
    for item_id, answer in re.findall(r"^(\w{6}) ([yn]{3})\b", read_all(folder / "answers"), re.MULTILINE):
        labels[item_id] = {
            "wording": answer[0] == "y",
            "style": answer[1] == "y",
            "meaning": answer[2] == "n",
            "usable": answer == "yyn",
        }
    return labels


@app.command()
def score(folder: Path) -> None:
    """Print each system's percentages in the blind reading, by job and in all."""
    labels = read_labels(folder)
    labelled: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for output in read_outputs(folder):
        if output.item.id in labels:
            labelled[output.system][output.job].append(labels[output.item.id] | output.row)
    for system, by_job in labelled.items():
        all_rows = [row for rows in by_job.values() for row in rows]
        for job, rows in [*by_job.items(), ("all", all_rows)]:
            print(f"{system}, {job}, n = {len(rows)}:", "; ".join(figures(job, rows)))


def figures(job: str, rows: list[Row]) -> Iterator[str]:
    """Yield the figures that apply to a job's labelled rows."""
    for label in ("usable", "style", "meaning"):
        yield f"{label} {percentage(row[label] for row in rows)}"
    if job in PARAPHRASE_JOBS:
        yield f"differ by more than a word {percentage(words_changed(row) > 1 for row in rows)}"
    if all("passes" in row for row in rows):
        yield f"passes {sum(row['passes'] for row in rows) / len(rows):.1f}"

    reached = [row for row in rows if row.get("rewrite_status") == "reached"]
    unflagged = [row for row in rows if row.get("needs_review") is False]
    if reached:
        yield f"reached {percentage(row in reached for row in rows)}"
        yield f"of those usable {percentage(row['usable'] for row in reached)}"
        yield f"and with a changed fact {percentage(not row['meaning'] for row in reached)}"
    elif unflagged:
        yield f"unflagged {percentage(row in unflagged for row in rows)}"
        yield f"of those usable {percentage(row['usable'] for row in unflagged)}"

    unusable = [row for row in rows if not row["usable"]]
    if job == "messages" and unusable:
        flagged = [row for row in unusable if row.get("needs_review")]
        yield f"{len(flagged)} of {len(unusable)} unusable ones flagged"


def words_changed(row: Row) -> int:
    """Return the edit distance from a source to its output, in words."""
    before = re.findall(r"\w+", row["input"].lower())
    after = re.findall(r"\w+", (row["output"] or "").lower())
    return Levenshtein.distance(before, after)


# The forced choice


class Triple(NamedTuple):
    """One system's three paraphrases of a source."""

    system: str
    job: str
    id: str
    paraphrases: list[tuple[str, str]]  # each text with its class, in the order that the reader sees


def read_triples(folder: Path) -> Iterator[Triple]:
    by_source = defaultdict(list)
    for system, job, item, _ in read_outputs(folder):
        attribute, _, label = item.steer.partition("=")
        if attribute == job:
            by_source[system, job, item.source].append((item.text, label))
    for (system, job, source), paraphrases in by_source.items():
        triple_id = short_hash(system, source, paraphrases)
        random.Random(triple_id).shuffle(paraphrases)
        yield Triple(system, job, triple_id, paraphrases)


def read_choices(folder: Path) -> dict[str, list[str]]:
    """Return the first letters of the classes that the reader chose, by triple id."""
    answers = re.findall(r"^(\w{6}) = (\w \w \w)\b", read_all(folder / "answers"), re.MULTILINE)
    return {triple_id: letters.split() for triple_id, letters in answers}


@app.command()
def choice_sheet(folder: Path) -> None:
    """Write the unanswered triples of `rewriter --table` to FOLDER/choices."""
    choices = read_choices(folder)
    shown = [format_triple(triple) for triple in read_triples(folder) if triple.id not in choices]
    random.Random(0).shuffle(shown)
    add_sheet(folder / "choices", CHOICE, shown)


def format_triple(triple: Triple) -> str:
    classes = ", ".join(sorted(label for _, label in triple.paraphrases))
    texts = "".join(f"{number}. {text}\n" for number, (text, _) in enumerate(triple.paraphrases, 1))
    return f"[{triple.id}] {classes}\n{texts}"


@app.command()
def choice_score(folder: Path) -> None:
    """Print each system's accuracy in the forced choice. Chance is 33%."""
    choices = read_choices(folder)
    accuracies = defaultdict(list)
    for triple in read_triples(folder):
        if triple.id in choices:
            pairs = zip(triple.paraphrases, choices[triple.id], strict=True)
            right = [label.startswith(letter) for (_, label), letter in pairs]
            accuracies[triple.system, triple.job].append(100 * sum(right) / len(right))
    for (system, job), by_source in accuracies.items():
        accuracy = with_interval(lambda sample: sum(sample) / len(sample), by_source)
        print(f"{system}, {job}, {len(by_source)} sources: accuracy {accuracy}")
