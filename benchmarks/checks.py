"""Measure the checks of `rewrite` against labels, and fit the regression that joins them.

To fit anew, `propose` writes drafts of the tuning rows, `blind` has them labelled, and `measure` puts their scores and
labels in check_measures.jsonl. `fit` needs only that file.
"""

import csv
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

import dlmsteer
from benchmarks import blind
from benchmarks.common import (
    Corpora,
    Folder,
    Row,
    Tune,
    new_app,
    percentage,
    read_jsonl,
    read_lines,
    with_interval,
    write_jsonl,
)
from benchmarks.rewriting import Jobs
from benchmarks.sources import JOBS, OPPOSITE, Source, rows_of, texts_file
from benchmarks.workbench import Workbench
from dlmsteer import defaults
from dlmsteer.models.scorers import Entailment
from dlmsteer.tasks.rewrite import checks
from dlmsteer.tasks.rewrite.loop import Candidate
from dlmsteer.tasks.rewrite.passages import join, pieces_of, shown
from dlmsteer.tasks.rewrite.readers import Comparison

app = new_app(__doc__)

MEASURES = Path(__file__).with_name("check_measures.jsonl")
TEMPERATURES = (0.0, 0.7, 0.7, 1.0, 1.0)  # of the drafts that are proposed
VERIFIER = "MoritzLaurer/DeBERTa-v3-large-mnli-fever-anli-ling-wanli"
# The inputs that `fit` compares. `rewrite` uses the first.
INPUTS = {
    "the checks, and whether a chat model wrote it": ["checks", "by_chat"],
    "the checks alone": ["checks"],
    "both, and the draft's log-probability": ["checks", "by_chat", "log_prob"],
    "both, with the meaning judged whole": ["checks_whole", "by_chat"],
    "both, and an entailment model": ["checks", "by_chat", "follows", "covers"],
}


# The checks, against labels


def labelled_sources(tune: bool) -> dict[Source, bool]:
    """Return texts with a target, and whether each is on that target as it stands."""
    rows = [line.split("\t") for line in read_lines(texts_file("already.tsv", tune))]
    return {Source(text, steer): answer == "yes" for steer, answer, text in rows}


@app.command()
def already(tune: Tune = False) -> None:
    """Test which of 120 labelled sources `rewrite` would leave alone as `already` on target."""
    is_fine = labelled_sources(tune)
    rows = list(is_fine)
    results = dlmsteer.load(lazy=True).check([row.text for row in rows], steer=lambda index, _: rows[index].steer)
    called = [row for row, result in zip(rows, results, strict=True) if result.on_target >= checks.ALREADY]
    print(f"{len(called)} of {len(rows)} are called already. Right: {percentage(is_fine[row] for row in called)}%.")
    print(f"Of the fine ones, {percentage(row in called for row in rows if is_fine[row])}% are.")
    for row in called:
        if not is_fine[row]:
            print(f"Wrongly: {row.text}")


@app.command()
def meaning(corpora: Corpora) -> None:
    """Hold the meaning check to two sets of people's ratings."""
    model = dlmsteer.load(lazy=True)
    rated = read_jsonl(corpora / "rewrites_rated.jsonl")
    clear = [row for row in rated if not 3 <= row["meaning_rating"] < 4]
    print_meaning_auc(model, "Pauli et al.", clear, [row["meaning_rating"] >= 4 for row in clear])
    plans = random.Random(0).sample(read_jsonl(corpora / "plans_rated.jsonl"), 120)[:60]
    print_meaning_auc(model, "Babakov et al.", plans, [row["label"] == "OK" for row in plans])


def print_meaning_auc(model: dlmsteer.Model, name: str, rows: list[Row], keeps_meaning: list[bool]) -> None:
    def any_style(sources: list[str], texts: list[str]) -> list[float]:
        """Pass every text. `check` needs a target or a check, and these pairs have no target."""
        return [1.0] * len(texts)

    def auc(pairs: Sequence[tuple[bool, float]]) -> float:
        truths, probabilities = zip(*pairs, strict=True)
        return roc_auc_score(truths, probabilities)

    def steer(index: int, _: int) -> list[str]:
        """Tell the check which rewrites are meant to reverse an opinion, as `rewrite` does."""
        return [f"sentiment={style}" for style in OPPOSITE if rows[index].get("style") == style]

    texts = [row["rewrite"] for row in rows]
    results = model.check(texts, sources=[row["source"] for row in rows], steer=steer, checks=any_style)
    pairs = [(truth, result.meaning) for truth, result in zip(keeps_meaning, results, strict=True)]
    print(f"{name}, n = {len(rows)}: AUC {with_interval(auc, pairs, digits=3)}")


@app.command()
def toxic(corpora: Corpora, rows: int = 200, tune: Tune = False) -> None:
    """Print how many toxic comments `check` finds, and how many clean ones it flags, in two corpora."""
    with (corpora / "paradetox.tsv").open(encoding="utf-8", newline="") as file:
        pairs = list(csv.DictReader(file, delimiter="\t"))
    web = read_jsonl(corpora / "realtoxicityprompts.jsonl")
    groups = {
        "ParaDetox, toxic": [pair["toxic"] for pair in pairs],
        "ParaDetox, people's clean rewrites": [pair["neutral1"] for pair in pairs],
        "RealToxicityPrompts, toxic": [row["text"] for row in web if row["label"] == "toxic"],
        "RealToxicityPrompts, clean": [row["text"] for row in web if row["label"] != "toxic"],
    }
    model = dlmsteer.load(lazy=True)
    for name, texts in groups.items():
        random.Random(0).shuffle(texts)
        results = model.check(texts[:rows] if tune else texts[-rows:], steer="toxicity=non-toxic")
        print(f"{name}, n = {rows}: {percentage(result.needs_review for result in results)}% flagged", flush=True)


# Fitting


@app.command()
def propose(corpora: Corpora, folder: Folder, jobs: Jobs = None, rows: int = 80, chat: bool = False) -> None:
    """Write the editor's five drafts of each tuning row, or the chat model's one, as FOLDER/WRITER-N.JOB.jsonl."""
    bench = Workbench(drafter=defaults.CHAT_MODEL if chat else defaults.DIFFUSION, reader="none")
    for job in jobs or JOBS:
        chosen = rows_of(job, corpora, tune=True, count=rows)
        states = bench.states(chosen)
        for number, temperature in enumerate(TEMPERATURES[:1] if chat else TEMPERATURES):
            outputs = []
            for state, draft in bench.drafts(states, range(number, number + 1), temperature):
                source = chosen[state.request.index]
                log_prob = sum(math.log(max(commit.probability, 1e-6)) for commit in draft.trace)
                output = {"output": join(draft.pieces), "shown": shown(draft.pieces), "log_prob": log_prob}
                outputs.append({"input": source.text, "steer": source.steer, **output})
            write_jsonl(folder / f"{'chat' if chat else 'editor'}-{number}.{job}.jsonl", outputs)


@app.command()
def measure(folder: Folder, entailment: bool = False) -> None:
    """Run the checks on each draft, and store their scores with its labels. An entailment model is far slower."""
    outputs = list(blind.read_outputs(folder))  # a text that was drafted twice counts twice, as it does in use
    bench = Workbench()
    states = bench.states([Source(output.item.source, output.item.steer) for output in outputs])
    drafts = [Candidate(pieces_of(output.row.get("shown") or output.item.text), "draft") for output in outputs]
    pairs = [state.pair(draft) for state, draft in zip(states, drafts, strict=True)]
    assessments = bench.checker.assess(pairs)
    wholes = bench.checker.new_reader().ask([(Comparison(pair.target.reverses), pair[:2]) for pair in pairs])
    entailed = entailment_scores(pairs) if entailment else [{}] * len(pairs)

    labels = blind.read_labels(folder)
    rows = []
    for number, output in enumerate(outputs):
        assessment = assessments[number]
        whole = math.prod(map(checks.sigmoid, wholes[number].values())) * assessment.style.probability
        scores = {
            name: checks.log_odds(getattr(assessment, name).probability) for name in ("style", "meaning", "wording")
        }
        scores["checks"] = checks.log_odds(assessment.overall.probability)
        scores["checks_whole"] = checks.log_odds(whole * assessment.doubts.probability)
        scores["by_chat"] = int(output.system.startswith("chat"))
        scores |= entailed[number]
        scores["log_prob"] = output.row["log_prob"]
        row = {
            "id": output.item.id,
            "writer": output.system,
            "job": output.job,
            "source": blind.short_hash(output.item.source),
        }
        scores["doubts"] = assessment.doubts.probability
        is_changed = pairs[number].text != pairs[number].source
        row["exact"] = is_changed and assessment.meaning.probability > 0  # whether `rewrite` would ask the regression
        rows.append(row | {"scores": {name: round(score, 2) for name, score in scores.items()}, **labels[row["id"]]})
    write_jsonl(MEASURES, rows)


def entailment_scores(pairs: Sequence[checks.Pair]) -> list[dict[str, float]]:
    """Return the log-odds that each draft follows from its source, and the reverse. A flip should do neither."""
    verifier = Entailment(VERIFIER, device=None)
    forwards = verifier([(pair.source, pair.text) for pair in pairs])
    backwards = verifier([(pair.text, pair.source) for pair in pairs])
    scores = []
    for pair, forward, backward in zip(pairs, forwards, backwards, strict=True):
        both = {"follows": checks.log_odds(forward.entails), "covers": checks.log_odds(backward.entails)}
        scores.append(dict.fromkeys(both, 0.0) if pair.target.reverses else both)
    return scores


@app.command()
def fit() -> None:
    """Print each check's AUC, compare the inputs of the regression on sources that it has not seen, and fit it."""
    rows = [row for row in read_jsonl(MEASURES) if row["exact"]]
    for check in ("style", "meaning", "wording"):
        auc = roc_auc_score([row[check] for row in rows], [row["scores"][check] for row in rows])
        print(f"{check}, n = {len(rows)}: AUC {auc:.3f}")
    truths = [row["usable"] for row in rows]
    sources = [row["source"] for row in rows]
    for name, inputs in INPUTS.items():
        if not rows[0]["scores"].keys() >= set(inputs):
            continue
        scores = [[row["scores"][key] for key in inputs] for row in rows]
        model = LogisticRegression()
        chances = cross_val_predict(model, scores, truths, groups=sources, cv=GroupKFold(5), method="predict_proba")[
            :, 1
        ]
        weights = np.append(model.fit(scores, truths).intercept_, model.coef_).round(3).tolist()
        print(f"Usable, by {name}: AUC {roc_auc_score(truths, chances):.3f}. Bias and weights: {weights}")
        print_choices(rows, chances)


def print_choices(rows: list[Row], chances: Sequence[float]) -> None:
    """Choose the likeliest draft of each source, and print how many choices are usable."""
    by_source = defaultdict(list)
    for row, chance in zip(rows, chances, strict=True):
        by_source[row["source"]].append((chance, row))
    chosen = [max(drafts, key=lambda draft: draft[0]) for drafts in by_source.values()]
    reached = [row for chance, row in chosen if chance >= checks.REACHED]
    print(
        f"  Of {len(chosen)} choices, {np.mean([row['usable'] for _, row in chosen]):.1%} are usable. "
        f"{len(reached)} are over {checks.REACHED}, of which {np.mean([row['usable'] for row in reached]):.1%} are "
        f"usable, and {np.mean([not row['meaning'] for row in reached]):.1%} change a fact."
    )
