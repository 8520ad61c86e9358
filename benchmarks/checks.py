"""Measure the checks of `rewrite` against labels, and fit the regressions that turn their scores into probabilities.

To fit anew, `propose` writes candidates for the tuning rows, `blind` has them labelled, and `measure` puts their
scores and labels in check_measures.jsonl. `fit` needs only that file.
"""

import json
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
    TEXTS,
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
from benchmarks.rewriting import DESCRIBED, Source, Workbench, sources, texts_file
from dlmsteer.tasks.rewrite import checks

app = new_app(__doc__)

MEASURES = Path(__file__).with_name("check_measures.jsonl")
WEIGHTS = Path(checks.__file__).with_name("weights.json")
ROWS = {"soften": 50, "simplify": 40, "clean": 60, "flip": 40, "letter": 30, "playful": 30}
# The options of each system's drafts. The small drafter errs often.
DRAFTS = {
    "plain": {},
    "steered": {"steered": True},
    "told": {"steered": True, "second": True},
    "sampled": {"steered": True, "temperature": 0.9},
    "small": {"drafter": "HuggingFaceTB/SmolLM2-360M-Instruct", "temperature": 0.5},
}
OURS = {"first", "told", "sampled", "edit"}  # "first" is the steered draft, or the plain one where there is no table
# Each regression's check and its scores, which are all that a row must have. `reverses` is 0 where a row lacks it.
REGRESSIONS = {
    "source style": ("style", ["score"]),
    "style": ("style", ["score", "kept"]),
    "meaning": ("meaning", ["follows", "covers", "reader", "drops", "level"]),
    "unverified meaning": ("meaning", ["reader", "drops", "level", "reverses"]),
    "wording": ("wording", ["reader", "same", "drops"]),
}
REPORTED_APART = (("style", "simplify"), ("unverified meaning", "flip"))  # a regression, and a job with its own AUC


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

    results = model.check([row["rewrite"] for row in rows], sources=[row["source"] for row in rows], checks=any_style)
    pairs = [(truth, result.meaning) for truth, result in zip(keeps_meaning, results, strict=True)]
    print(f"{name}, n = {len(rows)}: AUC {with_interval(auc, pairs, digits=3)}")


# Fitting


@app.command()
def propose(corpora: Corpora, folder: Folder) -> None:
    """Write each system's candidates for the tuning rows, as FOLDER/SYSTEM.JOB.jsonl."""
    bench = Workbench()
    for system in [*DRAFTS, "edit"]:
        for job, count in ROWS.items():
            path = folder / f"{system}.{job}.jsonl"
            if path.exists():
                continue
            rows = sources(job, corpora, tune=True)[:count]
            outputs = bench.edits(rows) if system == "edit" else bench.drafts(rows, **DRAFTS[system])
            pairs = zip(rows, outputs, strict=True)
            write_jsonl(path, [{"input": row.text, "steer": row.steer, **new} for row, new in pairs if new["output"]])


@app.command()
def measure(folder: Folder) -> None:
    """Run the checks on the labelled candidates, on sources alone, and on rewrites with a planted error."""
    rows: dict[tuple, Row] = defaultdict(lambda: {"by": [], "log_prob": None})  # by source, target and rewrite
    for source, is_fine in labelled_sources(tune=True).items():
        rows[*source, None] |= {"job": "already", "truth": {"style": is_fine}}
    for line in read_lines(TEXTS / "planted_tune.tsv"):
        steer, answer, source, text = line.split("\t")
        rows[source, steer, text] |= {"job": "planted", "truth": {"meaning": answer == "yes"}}
    labels = blind.read_labels(folder)
    for system, job, item, output in blind.read_outputs(folder):
        if item.id not in labels:
            continue
        row = rows[item]
        row |= {"job": job, "truth": {check: labels[item.id][check] for check in ("style", "meaning", "wording")}}
        row["by"].append(system)
        if system == "steered" or (system == "plain" and job in DESCRIBED):
            row["by"].append("first")
        if system not in ("small", "edit"):
            row["log_prob"] = output["log_prob"]
    bench = Workbench()
    for item, row in rows.items():
        row |= {"source": blind.short_hash(item[0]), "id": blind.short_hash(*item), **bench.measure(*item)}
    write_jsonl(MEASURES, rows.values())


@app.command()
def fit() -> None:
    """Write the weights, and report on sources that each fit has not seen."""
    rows = read_jsonl(MEASURES)
    weights = {}
    held_out = defaultdict(dict)  # by a row's id and a check, the probability that the default helpers would give
    for name, (check, keys) in REGRESSIONS.items():
        examples = [row for row in rows if is_example(row, name)]
        scores = [[row["scores"][check].get(key, 0) for key in keys] for row in examples]
        weights[name], probabilities = regress(name, examples, keys, scores, [row["truth"][check] for row in examples])
        for row, probability in zip(examples, probabilities, strict=True):
            held_out[row["id"]].setdefault(check, probability)

    candidates = [row for row in rows if {*OURS, "plain"} & {*row["by"]} and "meaning" in row["scores"]]
    chances = {row["id"]: np.prod(list(held_out[row["id"]].values())) for row in candidates}
    drafts = [row for row in candidates if row["log_prob"] is not None]
    scores = [[checks.log_odds(chances[row["id"]]), row["log_prob"]] for row in drafts]
    truths = [is_usable(row) for row in drafts]
    weights["draft"], probabilities = regress("draft", drafts, ["checks", "log_prob"], scores, truths)
    chances |= {row["id"]: probability for row, probability in zip(drafts, probabilities, strict=True)}
    print_choices(candidates, chances)
    lines = [f'"{name}": {json.dumps(fitted)}' for name, fitted in weights.items()]
    WEIGHTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def is_example(row: Row, regression: str) -> bool:
    check, keys = REGRESSIONS[regression]
    scores = row["scores"].get(check, {})
    if regression == "source style" and "kept" in scores:
        return False
    return check in row["truth"] and set(keys) - {"reverses"} <= scores.keys()


def is_usable(row: Row) -> bool:
    return all(row["truth"].values())


def regress(
    name: str, rows: list[Row], keys: list[str], scores: list[list[float]], truths: list[bool]
) -> tuple[dict[str, float], np.ndarray]:
    """Return a regression's weights, and each row's probability from a fit that did not see its source."""
    model = LogisticRegression(max_iter=1000)
    groups = [row["source"] for row in rows]
    by_class = cross_val_predict(model, scores, truths, groups=groups, cv=GroupKFold(5), method="predict_proba")
    probabilities = by_class[:, 1]
    by_kind = defaultdict(list)
    for row, truth, probability in zip(rows, truths, probabilities, strict=True):
        is_apart = row["job"] == "planted" or (name, row["job"]) in REPORTED_APART
        by_kind[row["job"] if is_apart else "the rest"].append((truth, probability))
    for kind, pairs in by_kind.items():
        print(f"{name}, {kind}: n = {len(pairs):,}, AUC {roc_auc_score(*zip(*pairs, strict=True)):.3f}")
    model.fit(scores, truths)
    weights = np.append(model.intercept_, model.coef_).round(3).tolist()
    return dict(zip(["bias", *keys], weights, strict=True)), probabilities


def print_choices(candidates: list[Row], chances: dict[str, float]) -> None:
    """Choose the likeliest of our candidates for each source, and print how many choices are usable."""
    by_source = defaultdict(list)
    for row in candidates:
        if OURS & {*row["by"]}:
            by_source[row["source"]].append((chances[row["id"]] * row["exact"], is_usable(row)))
    chosen = [max(pool) for pool in by_source.values()]
    reached = [usable for chance, usable in chosen if chance >= checks.REACHED]
    print(f"Usable choices: {sum(usable for _, usable in chosen)} of {sum(ROWS.values())}.")
    print(f"Over {checks.REACHED}: {len(reached)}, of which {np.mean(reached):.1%} are usable.")
