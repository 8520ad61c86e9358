"""Which tokens should a masked model write again? python -m benchmarks.reopening CORPORA FOLDER

Each rule starts from the same texts. In two rounds it reopens a fifth of their tokens, which RoBERTa-base refills under
a guide. The guide is MiniLM-L6, which this fine-tunes on Yelp sentences and keeps in FOLDER.
"""

import math
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import dlmsteer
from dlmsteer.config import REWRITING
from dlmsteer.engine.jobs import FIXED, Canvas, Job, appending
from dlmsteer.engine.runner import Runner
from dlmsteer.evaluation.quality import differences, perplexity
from dlmsteer.evaluation.recipes.recipe import Stage
from dlmsteer.evaluation.recipes.setup import Workspace
from dlmsteer.evaluation.statistics import estimate, mean
from dlmsteer.io.corpus import read_corpus
from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.kernels.tensors import by_length, padded
from dlmsteer.models.pretrained import Classifier
from dlmsteer.models.scorers import Perplexity
from dlmsteer.options import GenerateOptions
from dlmsteer.steering.guidance import Guides
from dlmsteer.tasks.continuing import Generation

MODEL, JUDGE = "FacebookAI/roberta-base", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GUIDE = Stage(
    train="classifier", corpus="yelp_train.tsv", base="sentence-transformers/all-MiniLM-L6-v2", epochs=0.15,
    batch_size=32, learning_rate=2e-4,
)  # fmt: skip
OPENINGS = Path(__file__).parent / "texts/opinions.csv"  # 80, model-written
OPPOSITE = {"positive": "negative", "negative": "positive"}
TEXTS, LENGTH, ROUNDS, SHARE, BATCH_TOKENS = 240, 10, 2, 0.2, 512


@dataclass(frozen=True)
class Text:
    prompt: list[int]
    tokens: list[int | None]
    beliefs: list[float]  # each token's unsteered log-probability
    target: str


class Writer:
    def __init__(self, model, classifier, **settings):
        task = Generation(Runner(model._backbone), GenerateOptions(int8=True, guide_on="output", **settings))
        self.runner, self.config, self.backbone = task.runner, task.config, task.backbone
        self.opening, self.closing = self.backbone.frame(chat=False)
        self.guides = dict(zip(OPPOSITE, Guides().resolve(f"{classifier}={each}" for each in OPPOSITE), strict=True))

    def write(self, texts, canvases, turn):
        """Fill each canvas's masks. All rules get the same noise at the same place."""
        jobs = [
            Job(canvas, self.config, self.runner.bind([self.guides[text.target]], self.config), (turn, number), start)
            for number, (text, canvas) in enumerate(zip(texts, canvases, strict=True))
            for start in [len(self.opening) + len(text.prompt)]
        ]
        texts = [replace(text, tokens=[*text.tokens], beliefs=[*text.beliefs]) for text in texts]
        for number, update in self.runner.run(jobs):
            assert not update.error, update.error
            for commit in update.commits:
                place = jobs[number].editable[commit.position] - jobs[number].start
                texts[number].tokens[place] = update.draft[commit.position]
                texts[number].beliefs[place] = math.log(max(commit.probability, 1e-30)) - commit.boost
        return texts

    def drafts(self, examples):
        """Continue each text toward the other class."""
        encode = self.backbone.vocabulary.encode
        texts = [Text(encode(each.text), [None] * LENGTH, [0.0] * LENGTH, OPPOSITE[each.label]) for each in examples]
        return self.write(
            texts, [appending(self.opening + t.prompt, LENGTH, self.closing, self.config) for t in texts], 0
        )

    def sources(self, examples):
        """No token of these was drawn, so the model rates them in one pass over the whole text."""
        for each in examples:
            tokens = self.backbone.vocabulary.encode(f" {each.text}")
            whole, first = self.opening + tokens + self.closing, len(self.opening)
            logits = self.backbone.predict([Query(whole, range(first, first + len(tokens)), range(len(whole)))])
            yield Text([], tokens, logits.log_softmax(1)[range(len(tokens)), tokens].tolist(), OPPOSITE[each.label])

    def revised(self, texts, rule):
        for turn in range(1, ROUNDS + 1):
            canvases = []
            for text, ratings in zip(texts, rule(self, texts, random.Random(turn)), strict=True):
                ranked = sorted(range(len(text.tokens)), key=ratings.__getitem__, reverse=True)
                reopened = ranked[: math.ceil(SHARE * len(ranked))]
                own = [None if place in reopened else token for place, token in enumerate(text.tokens)]
                tokens = [*self.opening, *text.prompt, *own, *self.closing]
                canvases.append(Canvas(tokens, [0 if each is None else FIXED for each in tokens], [0] * len(tokens)))
            texts = self.write(texts, canvases, turn)
        return texts

    def margins(self, logits, targets):
        """Return the guide's log-odds of each row's target."""
        signs = torch.tensor([1 if target == "positive" else -1 for target in targets])
        return signs * torch.sub(*self.guides["positive"].log_probs(logits))

    @property
    def reader(self):
        return self.guides["positive"].reader(self.backbone)

    def slopes(self, texts):
        """Return, for each text, the gradient of the log-odds [tokens, hidden] at its embeddings."""
        found = {}
        for batch in by_length(range(len(texts)), lambda number: len(texts[number].tokens), BATCH_TOKENS):
            tokens = padded([texts[number].tokens for number in batch], -1)
            embeddings = self.reader.embeddings[tokens].requires_grad_()
            odds = self.margins(self.reader.soft_logits(embeddings, tokens >= 0), [texts[n].target for n in batch])
            found.update(zip(batch, torch.autograd.grad(odds.sum(), embeddings)[0], strict=True))
        return [found[number][: len(text.tokens)] for number, text in enumerate(texts)]


def by_chance(writer, texts, rng):
    return [[rng.random() for _ in text.tokens] for text in texts]


def by_confidence(writer, texts, rng):
    return [[-belief for belief in text.beliefs] for text in texts]


def by_gradient_norm(writer, texts, rng):
    """TTA-Diffusion's importance."""
    return [slope.norm(dim=1).tolist() for slope in writer.slopes(texts)]


def by_gradient_gain(writer, texts, rng):
    """To first order, what the target gains if a token gives way to the mean embedding."""
    table = writer.reader.embeddings
    middle, slopes = table.mean(dim=0), zip(writer.slopes(texts), texts, strict=True)
    return [(slope * (middle - table[text.tokens])).sum(dim=1).tolist() for slope, text in slopes]


def by_word_alone(writer, texts, rng):
    """How far the guide finds a token against the target, with no context. `rewrite` edits by this."""
    tokens = sorted({token for text in texts for token in text.tokens})
    logits = writer.reader.hard_logits([[token] for token in tokens])
    odds = dict(zip(tokens, writer.margins(logits, ["positive"]).tolist(), strict=True))
    return [[odds[token] * (-1 if text.target == "positive" else 1) for token in text.tokens] for text in texts]


RULES = (by_chance, by_confidence, by_gradient_norm, by_gradient_gain, by_word_alone)


def compare(writer, texts, judge, fluency):
    """Print each rule's figures, and its paired differences from chance."""
    decode = writer.backbone.vocabulary.decode
    prompts = [decode(text.prompt) for text in texts]
    inputs, measured = [prompt or number for number, prompt in enumerate(prompts)], {}
    for rule in (*RULES, None):
        outputs = [decode(text.tokens) for text in (writer.revised(texts, rule) if rule else texts)]
        labels = [judge.labels[number].lower() for number in judge.logits(outputs).argmax(dim=1)]
        measured[rule] = rows = [
            {"accuracy": label == text.target, "loss": loss, "tokens": tokens}
            for text, label, (loss, tokens) in zip(texts, labels, fluency(prompts, outputs), strict=True)
        ]
        own = estimate({"accuracy": mean([row["accuracy"] for row in rows]), "perplexity": perplexity(rows)}, inputs)
        print(rule.__name__ if rule else "untouched", spelt(own), outputs[:4], sep="\n  ")
        print(f"  less chance: {spelt(differences(rows, measured[by_chance], inputs))}", flush=True)


def spelt(scores):
    spans = ((name, *scores["intervals"].get(name, (0, 0))) for name in ("accuracy", "perplexity"))
    return ", ".join(f"{name} {scores[name]:.3f} ({low:.3f} to {high:.3f})" for name, low, high in spans)


def main(corpora, folder):
    workspace = Workspace({"guide": GUIDE}, folder, [corpora], None, print)
    model, guide = dlmsteer.load(MODEL, device="cpu", dtype="float32"), workspace.model("guide")
    judging = Classifier(JUDGE, None), Perplexity(dlmsteer.defaults.PERPLEXITY_MODEL, None)
    print("Revising a guided draft")
    writer, openings = Writer(model, guide, guide_strength=0.5), list(read_corpus(OPENINGS))
    compare(writer, writer.drafts((openings * math.ceil(TEXTS / len(openings)))[:TEXTS]), *judging)
    print("Editing a sentence in place")
    writer, test = Writer(model, guide, **REWRITING), workspace.parts(GUIDE)["test"]
    sentences = [each for label in OPPOSITE for each in [own for own in test if own.label == label][: TEXTS // 2]]
    compare(writer, list(writer.sources(sentences)), *judging)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
