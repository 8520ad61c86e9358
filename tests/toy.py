"""A toy language that a tiny model learns in seconds: two adjectives that share one mood."""

import re
from itertools import product

from dlmsteer.io.corpus import Example
from dlmsteer.training.classifier import train_classifier
from dlmsteer.training.denoiser import train_denoiser
from dlmsteer.training.loop import Observer
from dlmsteer.training.plans import ClassifierPlan, DenoiserPlan

THINGS = ["food", "staff", "room", "view", "bed", "pool", "bar", "lift"]
WORDS = {"good": ["great", "lovely", "superb"], "bad": ["awful", "nasty", "grim"]}
EXAMPLES = [
    Example(f"the {thing} was {one} and {very}{other}", label)
    for label, words in WORDS.items()
    for thing, one, other, very in product(THINGS, words, words, ["", "very "])
]
SMALL = {"base": "scratch", "width": 64, "depth": 2, "batch_size": 32, "held_out": 0, "learning_rate": 1e-2}


def mood(text):
    """Return the sentence's mood, or None if it is not in the language."""
    for label, words in WORDS.items():
        word = f"({'|'.join(words)})"
        if re.fullmatch(f"the ({'|'.join(THINGS)}) was {word} and (very )?{word}", text):
            return label
    return None


def train(root, name):
    """`name` is a process, or "guide" for a classifier that has seen simplex noise."""
    if name != "guide":
        if not (root / name).exists():
            train_denoiser(
                EXAMPLES,
                root / name,
                DenoiserPlan(process=name, epochs={"simplex": 20, "masked": 25, "uniform": 50}[name], **SMALL),
                "cpu",
                Observer(),
            )
        return root / name
    plan = ClassifierPlan(denoiser=str(train(root, "simplex")), epochs=8, **SMALL)
    train_classifier(EXAMPLES, root / name, plan, "cpu", Observer())
    return root / name
