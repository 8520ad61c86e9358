"""Count the words of the built-in attributes: python scripts/make_builtins.py CORPORA_FOLDER"""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from dlmsteer.attributes.fitting import PIECE
from dlmsteer.io.corpus import read_corpus

DESTINATION = Path(__file__).parents[1] / "src/dlmsteer/attributes/builtin"
ATTRIBUTES = {
    "reading-level": (
        "onestopenglish.jsonl",
        ["elementary", "intermediate", "advanced"],
        "OneStopEnglish (Vajjala and Lučić 2018), CC BY-SA 4.0",
    ),
    "politeness": (
        "wikipedia_politeness.jsonl",
        ["polite", "neutral", "impolite"],
        "Stanford Politeness Corpus, Wikipedia part (Danescu-Niculescu-Mizil et al. 2013), CC BY 4.0",
    ),
    "toxicity": (
        "realtoxicityprompts.jsonl",
        ["non-toxic", "toxic"],
        "RealToxicityPrompts (Gehman et al. 2020), Apache-2.0; model-labelled by Perspective API",
    ),
    "sentiment": ("yelp_train.tsv", ["positive", "negative"], "Yelp sentences (Shen et al. 2017), Apache-2.0"),
    "formality": (
        "formality.jsonl",
        ["formal", "informal"],
        "Formality ratings (Pavlick and Tetreault 2016), CC BY 3.0",
    ),
}
# These classes are known by the words that they lack. Their own commonest words are only their corpus's topics.
UNMARKED = ("elementary", "intermediate", "neutral", "non-toxic", "formal")
AS_TYPED = ("reading-level", "politeness", "toxicity")  # the other corpora are tokenised
RATINGS = {"label_column": "score", "bins": "informal,-0.5,_,0.5,formal"}


def usual_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each word to its spelling inside a sentence, where that is nearly always a capitalised one."""
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for text in texts:
        for word in re.findall(r"(?<=[a-z,] )[A-Za-z]+", text):
            seen[word.lower()][word] += 1
    usual = {}
    for word, spellings in seen.items():
        [(commonest, count)] = spellings.most_common(1)
        if count >= max(3, 0.9 * spellings.total()):
            usual[word] = commonest
    return usual


def as_typed(text: str, spellings: Mapping[str, str]) -> str:
    """Undo lower-casing and Treebank tokenisation, which would otherwise be learnt as style."""
    text = re.sub(r"(\$ )?_num_( %)? ?", "", text)
    text = re.sub(r"`` ?", '"', re.sub(r" ?''", '"', text))
    text = re.sub(r" ' (?=(?:s|m|d|ve|ll|re)\b)", " '", text)
    text = re.sub(r" (n't\b|'(?:s|m|d|ve|ll|re)\b|[.,!?;:%)])", r"\1", text)
    text = re.sub(r"([($]) ", r"\1", text).strip()
    # First words stay in lower case: as a cue, "Great" would be spent on the Great Lakes.
    return re.sub(r"(?<!')\b[a-z]+\b", lambda word: spellings.get(word[0], word[0]), text)


def without_markup(text: str) -> str:
    """Drop placeholders such as <url>, and Wikipedia's tags and emphasis marks."""
    return re.sub(r" +(?=[.,?!](?: |$))", "", re.sub(r" ?</?[a-z]+>|''+", "", text))


def count_words(texts: Iterable[tuple[str, str]], classes: list[str]) -> dict[str, list[int]]:
    """Return each word's count in each class, from pairs of text and label."""
    counts: dict[str, list[int]] = defaultdict(lambda: [0] * len(classes))
    for text, label in texts:
        # Generated text follows a prompt, so a text's first word gets a space like any other.
        for word in PIECE.findall(" " + text.strip()):
            counts[word][classes.index(label)] += 1
    return counts


def as_json(credit: str, classes: list[str], counts: Mapping[str, list[int]]) -> str:
    """Lay out an attribute's file with one word on each line, the commonest first, so that its diffs can be read."""
    unmarked = [label for label in classes if label in UNMARKED]
    header = f'"source": {json.dumps(credit)},\n"classes": {json.dumps(classes)},\n"unmarked": {json.dumps(unmarked)}'
    ranked = sorted(counts, key=lambda word: (-sum(counts[word]), word))
    lines = ",\n".join(f"{json.dumps(word)}:{json.dumps(counts[word], separators=(',', ':'))}" for word in ranked)
    return f'{{{header},\n"words": {{\n{lines}\n}}}}\n'


def main(folder: Path) -> None:
    corpora = {}
    for name, (file, _, _) in ATTRIBUTES.items():
        labelling = RATINGS if name == "formality" else {"label_column": "label"}
        corpora[name] = list(read_corpus(folder / file, **labelling))
    spellings = usual_spellings(example.text for name in AS_TYPED for example in corpora[name])
    for name, (_, classes, credit) in ATTRIBUTES.items():
        clean = without_markup if name in AS_TYPED else partial(as_typed, spellings=spellings)
        counts = count_words([(clean(example.text), example.label) for example in corpora[name]], classes)
        (DESTINATION / f"{name}.json").write_text(as_json(credit, classes, counts), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
