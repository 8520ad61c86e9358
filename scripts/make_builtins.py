"""Count the words of the built-in attributes: python scripts/make_builtins.py CORPORA_FOLDER"""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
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
    commonest = {word: counts.most_common(1)[0] for word, counts in seen.items()}
    return {word: best for word, (best, count) in commonest.items() if count >= max(3, 0.9 * seen[word].total())}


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


def main(folder: Path) -> None:
    corpora = {
        name: list(read_corpus(folder / file, **RATINGS if name == "formality" else {"label_column": "label"}))
        for name, (file, _, _) in ATTRIBUTES.items()
    }
    spellings = usual_spellings(example.text for name in AS_TYPED for example in corpora[name])
    for name, (_, classes, credit) in ATTRIBUTES.items():
        counts: dict[str, list[int]] = {}
        for example in corpora[name]:
            text = without_markup(example.text) if name in AS_TYPED else as_typed(example.text, spellings)
            # Generated text follows a prompt, so a text's first word gets a space like any other.
            for piece in PIECE.findall(" " + text.strip()):
                counts.setdefault(piece, [0] * len(classes))[classes.index(example.label)] += 1
        ranked = sorted(counts.items(), key=lambda item: (-sum(item[1]), item[0]))
        lines = ",\n".join(f"{json.dumps(word)}:{json.dumps(row, separators=(',', ':'))}" for word, row in ranked)
        header = f'"source": {json.dumps(credit)},\n"classes": {json.dumps(classes)}'
        header += f',\n"unmarked": {json.dumps([label for label in classes if label in UNMARKED])}'
        (DESTINATION / f"{name}.json").write_text(f'{{{header},\n"words": {{\n{lines}\n}}}}\n', encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
