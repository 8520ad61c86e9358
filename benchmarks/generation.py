"""Whole sentences on the sentiment protocol's prompts: python -m benchmarks.generation ACTION CORPORA FOLDER [RUN ...]

`write` makes FOLDER/RUN.jsonl, and resumes. `score` judges those files, so another system's can lie beside them.
`classes` writes for the blind reading. So does `everyday`, with no length given, and it counts the broken endings.
`speed` times the presets. `data` trains a classifier on each RUN of reviews, or on as many `real` ones.
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from statistics import mean

import dlmsteer
from benchmarks.chat import JUDGE
from benchmarks.figures import interval, share
from benchmarks.rewrite_jobs import TEXTS
from dlmsteer import defaults
from dlmsteer.attributes.style import builtin_styles
from dlmsteer.evaluation.formatting import figure
from dlmsteer.io.corpus import Example, read_corpus
from dlmsteer.models.pretrained import Classifier
from dlmsteer.models.scorers import Similarity
from dlmsteer.text.sentences import grade_level
from dlmsteer.text.words import WORD, is_grammar
from dlmsteer.training.classifier import train_classifier
from dlmsteer.training.loop import Observer
from dlmsteer.training.plans import ClassifierPlan

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CLASSES = {
    label: f"{name}={label}"
    for name in ("reading-level", "politeness", "toxicity", "sentiment")
    for label in builtin_styles(name)
}
EVERYDAY_CLASSES = [*CLASSES.values(), "formality=formal", "formality=informal", "cefr=A2"]
SENTIMENTS = [CLASSES["positive"], CLASSES["negative"]]
WORD_PAIRS = [("window", "morning"), ("friend", "money"), ("rain", "children"), ("kitchen", "music")]
REVIEW_OPENINGS = """The food, The service, The staff, Our waiter, The pizza, The coffee, The prices, The room,
The owner, The manager, This place, This restaurant, This shop, The atmosphere, The portions, My burger, The salad,
The menu, Their customer service, The drinks, I, We, I will, I would, My husband, Everything, It was, They, Overall,
The hotel, The bar, The bread, The chicken, Dessert, The haircut, The mechanic, The doctor, The selection, The wait,
Breakfast"""
REVIEWS = {"preset": "fast", "prompts": REVIEW_OPENINGS.split(","), "sentences": 1, "samples": 10}

# Each run's calls of `generate`. The outputs of a call go to a file of their own.
RUNS = {
    **{preset: [{"preset": preset}] for preset in ("fast", "default", "best")},
    "chat-best": [{"preset": "best", "model": CHAT_MODEL, "chat": False}],
    "unsteered": [{"preset": "fast", "steer": [None]}],
    **{label: [{"preset": "fast", "steer": [CLASSES[label]]}] for label in CLASSES if CLASSES[label] not in SENTIMENTS},
    "include": [{"preset": "fast", "include": pair, "samples": 2, "seed": n} for n, pair in enumerate(WORD_PAIRS)],
    "reviews": [REVIEWS],
    "chat-reviews": [REVIEWS | {"model": CHAT_MODEL, "chat": False}],
    "longer-reviews": [REVIEWS | {"model": CHAT_MODEL, "chat": False, "sentences": 2}],
}
load = cache(dlmsteer.load)


def write(prompts, output, model=defaults.MODEL, steer=SENTIMENTS, sentences=2, samples=8, **keywords):
    prompts = [" ".join(each.split()) for each in prompts]
    targets = {"steer": lambda _, sample: steer[sample % len(steer)], "samples": samples}
    load(model).generate(prompts, sentences=sentences, output=output, **targets, **keywords)


def write_classes(folder, run, count=60):
    """Continue everyday openings toward each class in turn, for `benchmarks.blind`. A run is a preset, or `checked`."""
    openings, targets = (TEXTS / "openings.txt").read_text(encoding="utf-8").splitlines(), list(CLASSES.values())
    rows = [{"text": openings[n % 30], "steer": targets[(n + n // 30) % len(targets)]} for n in range(count)]
    options = {"checked": True} if run == "checked" else {"preset": run}
    output = folder / f"{run}.classes.jsonl"
    load(defaults.MODEL).generate(rows, steer=lambda n, _: rows[n]["steer"], sentences=2, output=output, **options)


def write_everyday(folder, preset, count=200):
    """Continue each everyday opening toward three classes and toward none, with no length given."""
    openings, targets = (TEXTS / "everyday.txt").read_text(encoding="utf-8").splitlines(), EVERYDAY_CLASSES
    rows = [
        {"text": openings[n % len(openings)], "steer": targets[n % len(targets)] if n >= len(openings) else ""}
        for n in range(count)
    ]
    output = folder / f"{preset}.everyday.jsonl"
    results = load().generate(rows, steer=lambda n, _: rows[n]["steer"] or None, preset=preset, output=output)
    broken = [each for each in results if each.finish_reason != "stop" or is_broken(each.text)]
    print(f"{preset}: {len(broken)} of {len(results)} end badly", *(repr(each.text) for each in broken), sep="\n  ")


def is_broken(text):
    """Say whether a text lacks a closing mark, or has a run of marks, lone letters and digits."""
    has_end = re.search(r"""[.!?]["”'’)]*\Z""", text)
    return not has_end or bool(re.search(r"(?:[^\w\s]\s?(?:\w\b|\d+)?\s?){4}", text))


def files(folder, run):
    return sorted(folder.glob(f"{run}.[0-9].jsonl"))


def records(folder, run):
    return [json.loads(line) for path in files(folder, run) for line in path.read_text(encoding="utf-8").splitlines()]


def commonest_words(rows):
    """Return, for each target, the content words that are in the most outputs."""
    outputs = defaultdict(list)
    for row in rows:
        outputs[row["target"]].append(set(WORD.findall(row["output"].lower().replace("’", "'"))))
    for target, texts in outputs.items():
        counts = Counter(word for words in texts for word in words if not is_grammar(word))
        yield f"{target}: " + ", ".join(f"{word} {count / len(texts):.0%}" for word, count in counts.most_common(4))


def score(folder, run):
    everything = records(folder, run)
    rows = [row for row in everything if row["output"]]
    judge = JUDGE if rows[0]["target"] in ("positive", "negative") else None
    report = dlmsteer.evaluate(files(folder, run), judge=judge)
    inputs, outputs = [row["input"] for row in rows], [row["output"] for row in rows]
    likeness = Similarity("sentence-transformers/all-MiniLM-L6-v2", None)(inputs, outputs)
    found = [f"{key} {figure(report, key)}" for key in ("accuracy", "perplexity", "dist_2", "dist_3")]
    found += [f"grade {interval(mean, [grade_level(row['input'] + row['output']) for row in rows])}"]
    found += [f"similarity to the prompt {interval(mean, likeness, 2)}"]
    found += [f"cut off {share(row['finish_reason'] == 'length' for row in rows)}"]
    print(f"{run}: {len(rows)} of {len(everything)} written", *found, *commonest_words(rows), sep="\n  ", flush=True)


def speed(prompts):
    def seconds(prompts, **keywords):
        start = time.perf_counter()
        load().generate(prompts, steer=SENTIMENTS[1], **keywords)
        return (time.perf_counter() - start) / len(prompts)

    seconds(prompts[:1], preset="best", max_new_tokens=4)  # loads the critic
    for preset in ("fast", "default", "best"):
        together = seconds(prompts, preset=preset, sentences=2)
        alone = mean(seconds([prompt], preset=preset, sentences=2) for prompt in prompts[:4])
        print(f"{preset}: {together:.2f} s a text in a batch of {len(prompts)}, {alone:.1f} s alone", flush=True)


def as_data(folder, corpora, runs):
    """Yelp's sentences are in lower case, which is all that the classifier's tokenizer sees in any case."""
    real = list(read_corpus(corpora / "yelp_train.tsv"))
    random.Random(0).shuffle(real)
    real = [each for label in ("positive", "negative") for each in [e for e in real if e.label == label][:200]]
    test = list(read_corpus(corpora / "yelp_sentences.jsonl"))
    for name in runs:
        made = [Example(row["input"] + (row["output"] or ""), row["target"]) for row in records(folder, name)]
        examples = real if name == "real" else made
        with tempfile.TemporaryDirectory() as trained:
            train_classifier(examples, Path(trained), ClassifierPlan(held_out=0, epochs=5), None, Observer())
            classifier = Classifier(trained, None)
            verdicts = classifier.logits([each.text for each in test]).argmax(dim=1)
        right = share(classifier.labels[number] == each.label for number, each in zip(verdicts, test, strict=True))
        print(f"trained on {len(examples)} texts of {name}: {right}% of {len(test)} real ones", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "score", "classes", "everyday", "speed", "data"])
    parser.add_argument("corpora", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    options = parser.parse_args()
    prompts = (options.corpora / "pplm_prompts.txt").read_text(encoding="utf-8").splitlines()
    if options.action == "speed":
        speed(prompts)
    elif options.action == "data":
        as_data(options.folder, options.corpora, options.runs)
    for run in options.runs:
        if options.action == "score":
            score(options.folder, run)
        elif options.action == "classes":
            write_classes(options.folder, run)
        elif options.action == "everyday":
            write_everyday(options.folder, run)
        elif options.action == "write":
            for number, call in enumerate(RUNS[run]):
                write(**{"prompts": prompts, **call}, output=options.folder / f"{run}.{number}.jsonl")


if __name__ == "__main__":
    main()
