"""Fit the logistic regressions that turn the scores of rewriting's checks into probabilities.

`propose` writes candidates for the tuning rows, `blind` has them labelled, and `measure` puts their scores and labels
in check_measures.jsonl. `fit` needs only that file.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks import blind
from benchmarks.common import TEXTS, Corpora, Folder, Row, new_app, read_jsonl, read_lines, write_jsonl
from benchmarks.rewriting import DESCRIBED, labelled_sources, sources
from benchmarks.workbench import Workbench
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
    weights["draft"], probabilities = regress(
        "draft", drafts, ["checks", "log_prob"], scores, [*map(is_usable, drafts)]
    )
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


def regress(name, rows, keys, scores, truths):
    """Return a regression's weights, and each row's probability from a fit that did not see its source."""
    model = LogisticRegression(max_iter=1000)
    groups = [row["source"] for row in rows]
    probabilities = cross_val_predict(model, scores, truths, groups=groups, cv=GroupKFold(5), method="predict_proba")[
        :, 1
    ]
    by_kind = defaultdict(list)
    for row, truth, probability in zip(rows, truths, probabilities, strict=True):
        is_apart = row["job"] == "planted" or (name, row["job"]) in (
            ("style", "simplify"),
            ("unverified meaning", "flip"),
        )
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
