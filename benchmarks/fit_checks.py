"""Fitting the weights of rewriting's checks: python -m benchmarks.fit_checks {propose,measure,fit} ...

1. `propose CORPORA FOLDER` writes candidates for the tuning rows, by several proposers, as FOLDER/PROPOSER.JOB.jsonl.
2. `python -m benchmarks.blind` has them labelled.
3. `measure CORPORA FOLDER` runs the checks, and writes their numbers and the labels to check_measures.jsonl.
4. `fit` needs only that file. It writes the weights, and reports on sources that each fit has not seen.
"""

import argparse
import contextlib
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks import blind
from benchmarks.rewrite_jobs import DESCRIBED, JOBS, TEXTS, read_lines, sources, write_lines
from dlmsteer.tasks.rewrite.checks import log_odds

MEASURES = Path(__file__).with_name("check_measures.jsonl")
WEIGHTS = Path(__file__).parents[1] / "src/dlmsteer/tasks/rewrite/checks/weights.json"
ROWS = {"soften": 50, "simplify": 40, "clean": 60, "flip": 40, "letter": 30, "playful": 30}
# The options of each proposer's drafts. The small drafter errs often.
DRAFTS = {
    "plain": {},
    "steered": {"steered": True},
    "told": {"steered": True, "second": True},
    "sampled": {"steered": True, "temperature": 0.9},
    "small": {"drafter": "HuggingFaceTB/SmolLM2-360M-Instruct", "temperature": 0.5},
}
OURS = {"first", "told", "sampled", "edit"}  # "first" is the steered draft, or the plain one where there is no table
# The weights for when a helper is missing are fitted without its measures.
WITHOUT = {"verifier": ("follows", "covers"), "reader": ("reader",)}


def propose(bench, corpora, folder, name, job):
    if (path := folder / f"{name}.{job}.jsonl").exists():
        return
    rows = sources(job, corpora, tune=True)[: ROWS[job]]
    found = bench.edits(rows) if name == "edit" else bench.drafts(rows, **DRAFTS[name])
    pairs = zip(rows, found, strict=True)
    write_lines(path, ({"input": row.text, "steer": row.steer, **own} for row, own in pairs if own["output"]))


def labelled(corpora, folder, job):
    """Return each item's source, target, rewrite or None, and labels."""
    if job == "already":
        return [(row.text, row.steer, None, {"style": row.is_on_target}) for row in sources(job, corpora, tune=True)]
    if job == "planted":
        lines = (line.split("\t") for line in (TEXTS / "planted_tune.tsv").read_text(encoding="utf-8").splitlines())
        return [(source, steer, text, {"meaning": answer == "yes"}) for steer, answer, source, text in lines]
    return [(*key, label) for key, label in blind.labels(folder).items() if label["job"] == job]


def measure(bench, corpora, folder, job):
    path = folder / "measures" / f"{job}.jsonl"
    rows = read_lines(path) if path.exists() else []
    known = {row["id"] for row in rows}
    items = [item for item in labelled(corpora, folder, job) if blind.name_of(*item[:3]) not in known]
    for (source, steer, text, label), found in zip(items, bench.measures([item[:3] for item in items]), strict=True):
        truth = {name: label[name] for name in ("style", "meaning", "wording") if name in label}
        names = {"job": job, "source": blind.name_of(source), "id": blind.name_of(source, steer, text)}
        rows.append({**names, "truth": truth, **found})
    write_lines(path, rows)


def gather(folder):
    by, log_probs = defaultdict(list), {}
    for system, job, key, row in blind.outputs(folder):
        is_first = system == "steered" or (system == "plain" and job in DESCRIBED)
        by[name := blind.name_of(*key)].extend([system, *["first"] * is_first])
        log_probs |= {} if system in ("small", "edit") else {name: row["log_prob"]}
    rows = (row for path in sorted(folder.glob("measures/*.jsonl")) for row in read_lines(path))
    write_lines(MEASURES, (row | {"by": by[row["id"]], "log_prob": log_probs.get(row["id"])} for row in rows))


def examples(rows):
    """Return, for each set of weights, its rows' sources, measures and labels."""
    found = defaultdict(list)
    for row in rows:
        for part, (model, values) in row["measures"].items():
            # A source's level is measured, and not fitted.
            variants = {model: values} if model != "level" and part in row["truth"] else {}
            for helper, names in WITHOUT.items() if part == "meaning" else ():
                for name, own in list(variants.items()):
                    variants[name.replace(f" {helper}", "")] = {k: v for k, v in own.items() if k not in names}
            for name, own in variants.items():
                found[name].append((row, own, row["truth"][part]))
    return found


def fit(sets):
    """Return the weights, and each row's probabilities from a fit that did not see its source."""
    weights, held_out = {}, defaultdict(dict)
    for name, own in sorted(sets.items()):
        keys = list(own[0][1])
        x, y = np.array([[values[key] for key in keys] for _, values, _ in own]), [truth for *_, truth in own]
        groups, model = [row["source"] for row, *_ in own], LogisticRegression(max_iter=1000)
        chances = cross_val_predict(model, x, y, groups=groups, cv=GroupKFold(5), method="predict_proba")[:, 1]
        for (row, *_), chance in zip(own, chances, strict=True):
            held_out[row["id"]][name] = chance
        model.fit(x, y)
        fitted = np.append(model.intercept_, model.coef_).round(3).tolist()
        weights[name] = dict(zip(["bias", *keys], fitted, strict=True))
        for kind, is_planted in (("our own", False), ("planted", True)):
            if len(some := np.flatnonzero([(row["job"] == "planted") == is_planted for row, *_ in own])):
                print(f"{name}, {kind}: n = {len(some):,}, AUC {roc_auc_score(np.take(y, some), chances[some]):.3f}")
    return weights, held_out


def joined(rows, held_out, without=None):
    """Return the sets of the last stage, which joins the checks' verdict with the proposer's confidence."""
    found = defaultdict(list)
    for row in rows:
        if {*OURS, "plain"} & {*row["by"]} and "meaning" in row["measures"]:
            models = {part: model for part, (model, _) in row["measures"].items() if part != without}
            if without in WITHOUT:
                models["meaning"] = models["meaning"].replace(f" {without}", "")
            chance = np.prod([held_out[row["id"]][model] for model in models.values()])
            values = {"checks": log_odds(chance)} | ({} if row["log_prob"] is None else {"log_prob": row["log_prob"]})
            values |= {without: 0} if without in values else {}
            found["edit" if row["log_prob"] is None else "draft"].append((row, values, all(row["truth"].values())))
    return found


def choose(rows, held_out, proposers=OURS, without=None):
    """Count the sources whose chosen candidate is usable, and the usable share of the likeliest 65% of those."""
    with contextlib.redirect_stdout(None):
        _, chances = fit(joined(rows, held_out, without))
    pools = defaultdict(list)
    for row in rows:
        if row["id"] in chances and proposers.intersection(row["by"]):
            chance = max(chances[row["id"]].values()) * (row["exact"] or without == "exact")
            pools[row["source"]].append((chance, all(row["truth"].values())))
    chosen = sorted(map(max, pools.values()), reverse=True)
    surest = chosen[: round(0.65 * len(chosen))]
    usable, share = sum(truth for _, truth in chosen), np.mean([truth for _, truth in surest])
    return f"{usable} of {sum(ROWS.values())}; {share:.0%} of those over {surest[-1][0]:.2f}"


def ablate(rows, held_out):
    print("The plain draft alone:", choose(rows, held_out, {"plain"}))
    print("The first draft alone:", choose(rows, held_out, {"first"}))
    print("All proposers and checks:", choose(rows, held_out))
    print("With the plain draft for the first:", choose(rows, held_out, OURS - {"first"} | {"plain"}))
    for name in sorted(OURS - {"first"}):
        print(f"Without {name} candidates:", choose(rows, held_out, OURS - {name}))
    for name in ("exact", "style", "meaning", "wording", *WITHOUT, "log_prob", "checks"):
        print(f"Without {name}:", choose(rows, held_out, without=name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["propose", "measure", "fit"])
    parser.add_argument("folders", type=Path, nargs="*")
    options = parser.parse_args()
    if options.action == "fit":
        fitted, held_out = fit(examples(rows := read_lines(MEASURES)))
        weights = json.loads(WEIGHTS.read_text()) | fitted | fit(joined(rows, held_out))[0]
        ablate(rows, held_out)
        WEIGHTS.write_text(
            "{\n" + ",\n".join(f'"{name}": {json.dumps(own)}' for name, own in weights.items()) + "\n}\n"
        )
        return
    from benchmarks.workbench import Workbench

    bench, (corpora, folder) = Workbench(), options.folders
    if options.action == "propose":
        for name in [*DRAFTS, "edit"]:
            for job in JOBS:
                propose(bench, corpora, folder, name, job)
    else:
        for job in [*JOBS, "already", "planted"]:
            measure(bench, corpora, folder, job)
        gather(folder)


if __name__ == "__main__":
    main()
