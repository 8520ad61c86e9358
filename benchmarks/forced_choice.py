"""DLM-SWAI's forced choice, for a blind reader: python -m benchmarks.forced_choice {sheets,score} FOLDER

FOLDER has the files of `benchmarks.rewriter --table`. The reader sees one source's three paraphrases, shuffled, and
must give each a different class. Chance is 33%. It answers each sheet of FOLDER/choices in a file in FOLDER/answers.
"""

import argparse
import random
import re
from collections import defaultdict
from pathlib import Path

from benchmarks.blind import name_of, outputs
from benchmarks.figures import interval

QUESTION = """Each item has three classes, and three texts that are meant to say the same thing, one in each class.
Give each text a different class, and guess where you must. Write one line for each item: its id, and the first letters
of the classes of texts 1, 2 and 3, as in "a1b2c3 = n p i".
"""


def triples(folder):
    """Yield each triple's system and job, its id, and its texts with their classes, shuffled."""
    by_source = defaultdict(list)
    for system, job, (source, steer, text), _ in outputs(folder):
        if steer.startswith(f"{job}="):
            by_source[system, job, source].append((text, steer.partition("=")[2]))
    for (system, job, source), texts in by_source.items():
        name = name_of(system, source, texts)
        random.Random(name).shuffle(texts)
        yield (system, job), name, texts


def answers(folder):
    text = "".join(path.read_text() + "\n" for path in folder.glob("answers/*"))
    return {name: letters.split() for name, letters in re.findall(r"^(\w{6}) = (\w \w \w)\b", text, re.MULTILINE)}


def write_sheet(folder):
    answered = answers(folder)
    items = []
    for _, name, texts in triples(folder):
        if name not in answered:
            classes = ", ".join(sorted(label for _, label in texts))
            lines = [f"{number}. {text}" for number, (text, _) in enumerate(texts, 1)]
            items.append("\n".join([f"[{name}] {classes}", *lines, ""]))
    random.Random(0).shuffle(items)
    (folder / "choices").mkdir(exist_ok=True)
    path = folder / "choices" / f"{len(list(folder.glob('choices/*'))) + 1}.txt"
    path.write_text("\n".join([QUESTION, *items]), encoding="utf-8")
    print(path)


def score(folder):
    answered = answers(folder)
    shares = defaultdict(list)
    for key, name, texts in triples(folder):
        if name in answered:
            right = [label.startswith(letter) for (_, label), letter in zip(texts, answered[name], strict=True)]
            shares[key].append(100 * sum(right) / len(right))
    for (system, job), own in shares.items():
        print(f"{system}, {job}, {len(own)} sources: accuracy", interval(lambda some: sum(some) / len(some), own))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["sheets", "score"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    (write_sheet if options.action == "sheets" else score)(options.folder)
