"""The blind reading: python -m benchmarks.blind {sheets,score} FOLDER

FOLDER has files SYSTEM.JOB.jsonl, whose rows have `input`, `steer` and `output`. `sheets` writes the outputs that
have no label yet to FOLDER/sheets, shuffled and with no sign of their system. A reader answers each sheet in a file
in FOLDER/answers. `score` prints each system's figures.
"""

import argparse
import hashlib
import random
import re
from collections import defaultdict
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from benchmarks.figures import share
from benchmarks.rewrite_jobs import read_lines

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
_ITEMS = 150  # in a sheet


def name_of(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:6]


def outputs(folder):
    """Yield each output's system, job, key and row."""
    for path in sorted(folder.glob("*.*.jsonl")):
        for row in read_lines(path):
            yield *path.stem.split("."), (row["input"], row["steer"], row["output"] or row["input"]), row


def labels(folder):
    text = "".join(path.read_text() + "\n" for path in folder.glob("answers/*"))
    answers = dict(re.findall(r"^(\w{6}) ([yn]{3})\b", text, re.MULTILINE))
    return {
        key: {
            "job": job,
            "wording": answer[0] == "y",
            "style": answer[1] == "y",
            "meaning": answer[2] == "n",
            "usable": answer == "yyn",
        }
        for _, job, key, _ in outputs(folder)
        if (answer := answers.get(name_of(*key)))
    }


def _item(source, steer, text, is_new):
    shown = f"Text: {source}{text}" if is_new else f"Source: {source}\nOutput: {text}"
    return f"[{name_of(source, steer, text)}] {TARGETS.get(steer) or steer.partition('=')[2]}\n{shown}\n"


def write_sheets(folder):
    asked = "".join(path.read_text(encoding="utf-8") for path in folder.glob("sheets/*"))
    keys = sorted({key for _, _, key, _ in outputs(folder) if f"[{name_of(*key)}]" not in asked})
    new = {key for _, _, key, row in outputs(folder) if row.get("task") == "continue"}
    random.Random(0).shuffle(keys)
    (folder / "sheets").mkdir(exist_ok=True)
    sheets = -(-len(keys) // _ITEMS)
    for part in range(sheets):
        items = [_item(*key, is_new=key in new) for key in keys[part::sheets]]
        path = folder / "sheets" / f"{len(list(folder.glob('sheets/*'))) + 1}.txt"
        path.write_text("\n".join([QUESTIONS + NEW_TEXTS * bool(new), *items]), encoding="utf-8")
        print(path)


def words_changed(row):
    before, after = (re.findall(r"\w+", text.lower()) for text in (row["input"], row["output"] or ""))
    return Levenshtein.distance(before, after)


def score(folder):
    known, systems = labels(folder), defaultdict(lambda: defaultdict(list))
    for system, job, key, row in outputs(folder):
        for name in (job, "all") if key in known else ():
            systems[system][name].append(known[key] | row)
    for system, jobs in systems.items():
        for job, rows in sorted(jobs.items(), key=lambda item: item[0] == "all"):
            figures = [f"{name} {share(row[name] for row in rows)}" for name in ("usable", "style", "meaning")]
            if job in ("politeness", "reading-level"):  # paraphrases
                figures.append(f"differ by more than a word {share(words_changed(row) > 1 for row in rows)}")
            if "passes" in rows[0]:
                figures.append(f"passes {sum(row['passes'] for row in rows) / len(rows):.1f}")
            if reached := [row for row in rows if row.get("rewrite_status") == "reached"]:
                figures.append(f"reached {share(row in reached for row in rows)}")
                figures.append(f"of those usable {share(row['usable'] for row in reached)}")
                figures.append(f"and with a changed fact {share(not row['meaning'] for row in reached)}")
            elif unflagged := [row for row in rows if row.get("needs_review") is False]:
                figures.append(f"unflagged {share(row in unflagged for row in rows)}")
                figures.append(f"of those usable {share(row['usable'] for row in unflagged)}")
            if job == "messages" and (bad := [row for row in rows if not row["usable"]]):
                figures.append(f"{sum(row['needs_review'] for row in bad)} of {len(bad)} unusable ones flagged")
            print(f"{system}, {job}, n = {len(rows)}:", "; ".join(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["sheets", "score"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    (write_sheets if options.action == "sheets" else score)(options.folder)
