"""Train the editor's adapter, from the rewriter's: python -m recipes.editor.train FOLDER [ROUND]

Each round starts from the one before, and writes FOLDER/round-N. A killed run resumes. README.md describes the data.
"""

import argparse
import csv
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from dlmsteer import defaults
from dlmsteer.models import marks
from dlmsteer.models.families.rewriter import Adapter, LowRank
from dlmsteer.tasks.rewrite.prompts import POINTLESS
from dlmsteer.training.loop import Observer
from dlmsteer.training.marking import Judged
from dlmsteer.training.pairs import Pair
from dlmsteer.training.plans import RewriterPlan
from dlmsteer.training.rewriter import train_rewriter
from recipes.rewriter import train as rewriter

T = TypeVar("T")

HERE = Path(__file__).parent
LEARNING_RATES = {1: 3e-4, 2: 2.5e-4, 3: 2.5e-4, 4: 1.2e-4}
SENTIMENTS = ("positive", "negative")
COURTESY = re.compile(r"afraid|sorry|unfortunately|please|thank|could you|would you|may I", re.IGNORECASE)

# How many of the rewriter's pairs are taken of each style: to draft in round 1, to draft in later rounds so that
# no style fades, and as examples of their style.
FIRST = {"polite": 1500, "elementary": 1300, "positive": 700, "negative": 700, "formal": 250, "non-toxic": 250}
REHEARSED = dict.fromkeys(("neutral", "impolite", "intermediate", "advanced", "informal", "toxic", "paraphrase"), 60)
SHOWN = dict.fromkeys(("polite", "elementary", "formal", "non-toxic", *SENTIMENTS), 110)
SHOWN |= dict.fromkeys(("neutral", "impolite", "informal", "toxic"), 70)

# What a planted error makes of the answers: fluent, complete, faithful.
PLANTED = {"changed": "ynn", "lost": "yny", "added": "yyn", "garbled": "nyy"}


def rows_of(number: int, name: str) -> list[dict[str, str]]:
    with (HERE / f"round-{number}" / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def shuffled(items: Iterable[T], seed: int) -> list[T]:
    ordered = list(items)
    random.Random(seed).shuffle(ordered)
    return ordered


def of_the_rewriter(counts: dict[str, int], seed: int) -> list[Pair]:
    """Draw so many of the rewriter's pairs of each style, those first that it was not trained on."""
    seen = {pair for number in rewriter.ROUNDS for pair in rewriter.examples_of(number)}
    pairs = shuffled((pair for path in sorted(rewriter.PAIRS.glob("*.tsv")) for pair in rewriter.pairs_in(path)), seed)
    pairs.sort(key=lambda pair: pair in seen)
    return [pair for style, count in counts.items() for pair in [pair for pair in pairs if pair.style == style][:count]]


# What it learns to write


def new_pairs(number: int) -> list[Pair]:
    """Return the pairs that were written for a round."""
    styles = sorted(path.stem for path in (HERE / f"round-{number}" / "pairs").glob("*.tsv"))
    return [Pair(row["source"], row[style], style) for style in styles for row in rows_of(number, f"pairs/{style}.tsv")]


def pairs_of(number: int) -> list[Pair]:
    """Each round takes the corrections of its labelled drafts. Round 2 leaves half of its new pairs to round 3."""
    if number == 1:
        return of_the_rewriter(FIRST, seed=1)
    if number == 4:
        return courteous_pairs()
    drafts = rows_of(number, "drafts.tsv")
    mended = [Pair(row["source"], row["correction"], row["style"]) for row in drafts if row["correction"]]
    rehearsed = of_the_rewriter(REHEARSED, seed=number)
    if number == 2:
        by_source = {pair.before: pair for pair in [*shuffled(new_pairs(2), seed=0)[::2], *mended]}
        return [*by_source.values(), *rehearsed]
    return [*shuffled(new_pairs(2), seed=0)[1::2], *new_pairs(3), *mended, *rehearsed]


def courteous_pairs() -> list[Pair]:
    """Round 3 teaches it to drop a jab and add nothing, which still reads as curt. These pairs add a courtesy."""
    pairs = shuffled([*new_pairs(2), *new_pairs(3)], seed=4)
    courteous = [pair for pair in pairs if pair.style == "polite" and COURTESY.search(pair.after)]
    courteous = [pair for pair in courteous if not COURTESY.search(pair.before) and len(pair.before.split()) <= 25]
    others = [pair for pair in pairs if pair.style != "polite"]
    return [*courteous[:550], *others[:200], *of_the_rewriter(dict.fromkeys(REHEARSED, 5), seed=4)]


# What it learns to judge


def compared(style: str, source: str, text: str, answers: str, mended: str = "") -> Judged:
    """Label a rewrite with its `answers`, a y or n for each of the comparisons."""
    reverses = style in SENTIMENTS
    passes = {topic: answer == "y" for topic, answer in zip(marks.COMPARISONS, answers, strict=True)}
    return Judged(marks.beside(source, text, reverses), passes, mended and marks.beside(source, mended, reverses))


def styled(topic: str, text: str, passes: bool, mended: str = "") -> Judged:
    return Judged(marks.alone(text), {topic: passes}, mended and marks.alone(mended))


def judged_drafts(number: int) -> Iterator[Judged]:
    """Yield each labelled draft. The faulty ones are what it must learn to find, so they come twice."""
    for index, row in enumerate(rows_of(number, "drafts.tsv")):
        style, source, draft, correction = row["style"], row["source"], row["draft"], row["correction"]
        fluent, has_style, *meaning = row["answers"]
        comparisons = "".join([fluent, *meaning])
        if comparisons == "yyy":
            yield compared(style, source, draft, comparisons)
        else:
            yield from [compared(style, source, draft, comparisons, correction)] * 2
        if style in SHOWN and has_style == "n":
            yield styled(style, draft, False, correction)
        elif style in SHOWN and index % 3 == 0:
            yield styled(style, draft, True)


def judged_styles(number: int) -> Iterator[Judged]:
    """Yield the texts that were labelled alone or with a twin, and both sides of some pairs."""
    for row in rows_of(number, "styles.tsv"):
        yield styled(row["topic"], row["text"], row["answer"] == "yes")
    for row in rows_of(number, "twins.tsv"):
        yield styled(row["topic"], row["fails"], False, row["passes"])
    pairs = of_the_rewriter({style: count for style, count in SHOWN.items() if style not in FIRST}, seed=number)
    for style in FIRST:  # the rewriter's sources for these are not all off target, but the new ones are
        pairs += shuffled((pair for pair in new_pairs(number) if pair.style == style), seed=2)[: SHOWN[style]]
    for before, after, style in pairs:
        if style == "neutral":  # whose sources are often neutral too
            yield styled(style, after, True)
        else:
            yield styled(style, before, False, "" if after == POINTLESS else after)
    for pair in shuffled((pair for pair in pairs if pair.style in ("polite", "impolite")), seed=2)[: SHOWN["neutral"]]:
        yield styled("neutral", pair.after, False)


def judged_of(number: int) -> list[Judged]:
    """Round 2 also has planted errors. Each later one goes through some earlier texts again, so that no topic fades."""
    if number == 1:
        return []
    if number == 4:
        return shuffled(judged_of(3), seed=4)[::20]
    if number == 3:
        return [*judged_drafts(3), *judged_styles(3), *shuffled(judged_of(2), seed=3)[::2]]
    rows = rows_of(2, "planted.tsv")
    planted = [compared(row["style"], row["source"], row["faulty"], PLANTED[row["kind"]], row["sound"]) for row in rows]
    return [*judged_drafts(2), *planted, *judged_styles(2)]


def averaged(first: Adapter, second: Adapter) -> Adapter:
    """Return the mean of two adapters' weights, as in a model soup (Wortsman et al. 2022)."""
    layers = {}
    for name, layer in first.layers.items():
        other = second.layers[name]
        layers[name] = LowRank(down=(layer.down + other.down) / 2, up=(layer.up + other.up) / 2)
    head = {topic: (row + second.head[topic]) / 2 for topic, row in first.head.items()}
    return replace(first, layers=layers, head=head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("last", type=int, nargs="?", default=max(LEARNING_RATES), help="the round to stop after")
    options = parser.parse_args()
    for number in range(1, options.last + 1):
        output = options.folder / f"round-{number}"
        if (output / "rewriter.json").exists():
            continue
        plan = RewriterPlan(
            base=str(defaults.REWRITER_FOLDER if number == 1 else options.folder / f"round-{number - 1}"),
            epochs=1,
            learning_rate=LEARNING_RATES[number],
            held_out=0.005,
            checkpoint_minutes=3,
        )
        train_rewriter(pairs_of(number), output, plan, None, Observer(log=print), judged_of(number))
    if options.last == max(LEARNING_RATES):
        (options.folder / "editor").mkdir(exist_ok=True)
        soup = averaged(Adapter.read(options.folder / "round-2"), Adapter.read(options.folder / "round-4"))
        soup.save_pretrained(options.folder / "editor")


if __name__ == "__main__":
    main()
