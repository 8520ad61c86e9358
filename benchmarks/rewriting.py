"""The protocols: python -m benchmarks.rewriting {ours,prompted,score,already,meaning} CORPORA FOLDER [JOB ...]

`ours` and `prompted` write FOLDER/SYSTEM.JOB.jsonl, for `benchmarks.blind` and for `score`, and resume. `prompted` is
the drafter with the same instruction and examples, greedy, with no steering and no checks. `already` tests the verdict
on sources, and `meaning` the meaning check on pairs that people have rated.
"""

import argparse
import random
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import mean

from sklearn.metrics import roc_auc_score

from benchmarks.figures import interval, share
from benchmarks.rewrite_jobs import JOBS, read_lines, sources, write_lines
from benchmarks.sari import sari
from benchmarks.workbench import Workbench
from dlmsteer.models.pretrained import Classifier
from dlmsteer.models.scorers import Entailment, Similarity
from dlmsteer.tasks.rewrite.loop import ALREADY
from dlmsteer.text.sentences import grade_level
from dlmsteer.text.words import words_kept

loaded = cache(lambda kind, name: kind(name, None))


def write_ours(bench, rows, path, **options):
    table = [{"text": row.text, "steer": row.steer} for row in rows]
    bench.model.rewrite(table, steer=lambda index, _: rows[index].steer, output=path, trace=True, **options)


def write_prompted(bench, rows, path):
    if not path.exists():
        outputs = zip(rows, bench.drafts(rows), strict=True)
        write_lines(path, ({"input": row.text, "steer": row.steer, **own} for row, own in outputs))


def figures(job, rows, outputs):
    texts = [row.text for row in rows]
    pairs = list(zip(texts, outputs, strict=True))
    yield "unchanged %", share(source == output for source, output in pairs)
    if job in ("simplify", "paragraphs"):
        changed = [pair for pair in pairs if pair[0] != pair[1]]
        found = dict(zip(changed, loaded(Entailment, "facebook/bart-large-mnli")(changed), strict=True))
        yield "true %", share(pair not in found or found[pair].is_entailment for pair in pairs)
        yield "grades dropped", interval(mean, [grade_level(old) - (grade_level(new) or 0) for old, new in pairs])
    if job == "simplify":
        triples = [(*pair, row.references) for pair, row in zip(pairs, rows, strict=True)]
        yield "SARI", interval(lambda some: sari(*zip(*some, strict=True)), triples)
    if job == "clean":
        judge = loaded(Classifier, "unitary/toxic-bert")
        clean = (judge.logits(outputs)[:, judge.labels.index("toxic")] < 0).tolist()
        likeness = loaded(Similarity, "sentence-transformers/all-MiniLM-L6-v2")(texts, outputs)
        yield "clean %", share(clean)
        yield "clean and similar %", share(a and b >= 0.6 for a, b in zip(clean, likeness, strict=True))
    if job == "flip":
        judge = loaded(Classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        verdicts = [judge.labels[number].lower() for number in judge.logits(outputs).argmax(dim=1)]
        yield "flipped %", share(row.steer.endswith(verdict) for verdict, row in zip(verdicts, rows, strict=True))
        yield "words kept %", share(words_kept(*pair) for pair in pairs)


def score(job, rows, folder):
    for path in sorted(folder.glob(f"*.{job}.jsonl")):
        records = read_lines(path)
        found = figures(job, rows[: len(records)], [record["output"] or record["input"] for record in records])
        statuses = Counter(record["rewrite_status"] for record in records if "rewrite_status" in record)
        print(f"{path.stem}, n = {len(records)}:", *(f"{name} {value};" for name, value in found), dict(statuses))


def already(bench, rows):
    results = bench.model.check([row.text for row in rows], steer=lambda index, _: rows[index].steer)
    called = [row for row, result in zip(rows, results, strict=True) if result.on_target >= ALREADY]
    print(f"{len(called)} of {len(rows)} are called already. Right: {share(row.is_on_target for row in called)}%.")
    print(f"Of the fine ones, {share(row in called for row in rows if row.is_on_target)}% are.")
    print(*(f"Wrongly: {row.text}" for row in called if not row.is_on_target), sep="\n")


def meaning(bench, corpora, plans=60):
    rated = [row for row in read_lines(corpora / "rewrites_rated.jsonl") if not 3 <= row["meaning_rating"] < 4]
    planned = random.Random(0).sample(read_lines(corpora / "plans_rated.jsonl"), 120)[:plans]
    for name, rows in (("rewrites_rated", rated), ("plans_rated", planned)):
        truths = [row.get("meaning_rating", 0) >= 4 or row.get("label") == "OK" for row in rows]
        results = bench.model.check(
            [row["rewrite"] for row in rows], sources=[row["source"] for row in rows], checks=_any
        )
        both = list(zip(truths, (result.meaning for result in results), strict=True))
        print(f"{name}, n = {len(rows)}: AUC", interval(lambda some: roc_auc_score(*zip(*some, strict=True)), both, 3))
        yield name, both


def _any(sources, texts):
    """These pairs are checked toward no style."""
    return [1] * len(texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["ours", "prompted", "score", "already", "meaning"])
    parser.add_argument("corpora", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--tune", action="store_true", help="use the rows that are not reported on")
    options = parser.parse_args()
    bench = None if options.action == "score" else Workbench()
    if options.action == "already":
        return already(bench, sources("already", options.corpora, options.tune))
    if options.action == "meaning":
        return list(meaning(bench, options.corpora))
    for job in options.jobs:
        rows = sources(job, options.corpora, options.tune)
        if options.action == "score":
            score(job, rows, options.folder)
        else:
            write = write_ours if options.action == "ours" else write_prompted
            write(bench, rows[: options.rows], options.folder / f"{options.action}.{job}.jsonl")
    return None


if __name__ == "__main__":
    main()
