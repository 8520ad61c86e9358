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
LEARNING_RATES = {1: 3e-4, 2: 2.5e-4, 3: 2.5e-4, 4: 1.2e-4, 5: 2.5e-4, 6: 2e-4, 7: 1.2e-4}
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
    """Rounds 2 and 3 take the corrections of their labelled drafts, and each half of the new pairs of round 2."""
    if number == 1:
        return of_the_rewriter(FIRST, seed=1)
    if number == 4:
        return courteous_pairs()
    if number >= 5:
        minimal = new_pairs(number) if number < 7 else shuffled([*new_pairs(5), *new_pairs(6)], seed=7)[:750]
        pointless = [pair for pair in shuffled(new_pairs(2), seed=number) if pair.after == POINTLESS]
        return [*minimal, *pointless, *of_the_rewriter(dict.fromkeys(REHEARSED, 20), seed=number)]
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


def judged_texts(number: int) -> list[Judged]:
    return [styled(row["topic"], row["text"], row["answer"] == "yes") for row in rows_of(number, "styles.tsv")]


def judged_twins(number: int) -> list[Judged]:
    return [styled(row["topic"], row["fails"], False, row["passes"]) for row in rows_of(number, "twins.tsv")]


def judged_styles(number: int) -> Iterator[Judged]:
    """Yield the texts that were labelled alone or with a twin, and both sides of some pairs."""
    yield from judged_texts(number)
    yield from judged_twins(number)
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


def judged_names() -> list[Judged]:
    """Label words with a capital. A name is one that the rewrites have inside a sentence, and never in lower case."""
    pairs = [pair for number in (2, 3, 5) for pair in new_pairs(number)]
    rewrites = " ".join(pair.after for pair in pairs)
    inside = set(re.findall(r"(?<=[a-z] )[A-Z][a-z]{2,}\b", rewrites))
    in_lower_case = {word.title() for word in re.findall(r"\b[a-z]{3,}\b", rewrites)}
    opening = {word for pair in pairs for word in re.findall(r"^[A-Z][a-z]{2,}\b", pair.before)}
    # What a formal rewrite has replaced is slang or misspelt.
    casual = [pair.before for pair in pairs if pair.style == "formal"]
    replaced = {word.title() for text in casual for word in re.findall(r"\b[a-z]{3,}\b", text)} - in_lower_case
    names = shuffled(sorted(inside - in_lower_case), seed=5)[:900]
    others = [*sorted(opening & in_lower_case - inside), *sorted(replaced - inside)]
    others = shuffled(others, seed=5)[:1400]
    return [styled("name", word, word in names) for word in [*names, *others]]


def judged_planted(number: int) -> list[Judged]:
    rows = rows_of(number, "planted.tsv")
    return [compared(row["style"], row["source"], row["faulty"], PLANTED[row["kind"]], row["sound"]) for row in rows]


def judged_minimal_edits() -> list[Judged]:
    """A minimal edit is a near twin of its source, which shows best what makes a style. It is also a sound rewrite."""
    pairs = shuffled((pair for pair in new_pairs(5) if pair.before != pair.after), seed=5)
    twins = [styled(style, before, False, after) for before, after, style in pairs[:500]]
    return twins + [compared(style, before, after, "yyy") for before, after, style in pairs[500:1000]]


def judged_of(number: int) -> list[Judged]:
    """Each round after the second goes through some earlier texts again, so that no topic fades."""

    def again(earlier: int, one_in: int) -> list[Judged]:
        return shuffled(judged_of(earlier), seed=number)[::one_in]

    match number:
        case 2:
            return [*judged_drafts(2), *judged_planted(2), *judged_styles(2)]
        case 3:
            return [*judged_drafts(3), *judged_styles(3), *again(2, one_in=2)]
        case 4:
            return again(3, one_in=20)
        case 5:
            words = [*judged_names(), *judged_texts(5) * 2]
            return [*words, *again(2, one_in=12), *again(3, one_in=16), *judged_minimal_edits()]
        case 6:
            new = [*judged_drafts(6), *judged_planted(6), *judged_twins(6)]
            return [*new, *judged_texts(3), *again(5, one_in=3), *again(3, one_in=30)]
        case 7:
            return [*judged_drafts(7), *judged_twins(7), *again(6, one_in=12), *again(5, one_in=20)]
    return []


def averaged(first: Adapter, second: Adapter) -> Adapter:
    """Return the mean of two adapters, as in a model soup (Wortsman et al. 2022). It has the first's topics."""
    layers = {}
    for name, layer in first.layers.items():
        other = second.layers[name]
        layers[name] = LowRank(down=(layer.down + other.down) / 2, up=(layer.up + other.up) / 2)
    head = {topic: (row + second.head.get(topic, row)) / 2 for topic, row in first.head.items()}
    return replace(first, layers=layers, head=head)


def start_of(number: int, folder: Path) -> Path:
    """Return the adapter that a round starts from."""
    if number == 1:
        return defaults.REWRITER_FOLDER
    if number == 5:
        return save_mean(folder, 2, 4)
    return folder / f"round-{number - 1}"


def save_mean(folder: Path, first: int, second: int) -> Path:
    output = folder / f"mean-{first}-{second}"
    output.mkdir(exist_ok=True)
    averaged(Adapter.read(folder / f"round-{first}"), Adapter.read(folder / f"round-{second}")).save_pretrained(output)
    return output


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
            base=str(start_of(number, options.folder)),
            epochs=1,
            batch_size=4 if number < 5 else 8,
            learning_rate=LEARNING_RATES[number],
            held_out=0.005,
            checkpoint_minutes=3,
        )
        scattered_share = 1 / 3 if number < 5 else 0.1  # checked drafts are written from left to right
        train_rewriter(pairs_of(number), output, plan, None, Observer(log=print), judged_of(number), scattered_share)
    if options.last == max(LEARNING_RATES):
        print(f"The editor is in {save_mean(options.folder, 6, 7)}.")


if __name__ == "__main__":
    main()
