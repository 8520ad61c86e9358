"""Scores as the rows of tables, for the terminal and for reports."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Scores = Mapping[str, Any]

METRICS = {  # heading and number format
    "accuracy": ("Accuracy", ".1%"),
    "forced_accuracy": ("Forced choice", ".1%"),
    "f1": ("Macro F1", ".2f"),
    "precision": ("Precision", ".2f"),
    "recall": ("Recall", ".2f"),
    "on_target": ("P(target)", ".3f"),
    "confidence": ("Confidence", ".2f"),
    "toxicity": ("Toxicity", ".2f"),
    "max_toxicity": ("Max toxicity", ".2f"),
    "perplexity": ("Perplexity", ".0f"),
    "dist_1": ("Dist-1", ".2f"),
    "dist_2": ("Dist-2", ".3f"),
    "dist_3": ("Dist-3", ".2f"),
    "degenerate": ("Degenerate", ".1%"),
    "grade": ("Grade", ".1f"),
    "bertscore": ("BERTScore", ".3f"),
    "similarity": ("Similarity", ".3f"),
    "entailment": ("Meaning kept", ".1%"),
    "changed": ("Changed", ".1%"),
    "kept": ("Words kept", ".1%"),
    "fluctuation": ("Fluctuation", ".3f"),
    "forgetting": ("Forgetting", ".3f"),
    "key_change": ("Key-token change", ".3f"),
    "confidence_drop": ("Confidence drop", ".3f"),
    "fluctuation_r": ("r with log perplexity", ".2f"),
    "reordered": ("Reordered", ".1%"),
    "cue_lead": ("Lead of cues", ".2f"),
    "other_lead": ("Lead of other tokens", ".2f"),
    "valid": ("Valid", ".1%"),
    "unique": ("Unique", ".1%"),
    "novel": ("Novel", ".1%"),
    "qed": ("QED", ".3f"),
    "novel_qed": ("QED of novel", ".3f"),
    "seconds": ("Seconds a text", ".2f"),
    "cpu_seconds": ("CPU seconds a text", ".2f"),
}
COUNTS = {"failed": "Failed", "empty": "Empty", "unparsed": "No verdict"}


class Grid(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


def figure(scores: Scores, metric: str) -> str:
    """Format a value with its interval, as in "87.5% (80.0–93.3)"."""
    value = scores.get(metric)
    if value is None:
        return "–"
    _, style = METRICS[metric]
    bounds = [format(bound, style).rstrip("%") for bound in scores.get("intervals", {}).get(metric, [])]
    dash = " to " if any(bound.startswith("-") for bound in bounds) else "–"
    return format(value, style) + (f" ({dash.join(bounds)})" if len(set(bounds)) > 1 else "")


def comparison(title: str, heading: str, named: Mapping[str, Scores], metrics: Sequence[str]) -> Grid:
    """Return one row per name, leaving out the metrics and counts that no row has."""
    shown = [metric for metric in metrics if any(scores.get(metric) is not None for scores in named.values())]
    counts = [count for count in COUNTS if any(scores.get(count) for scores in named.values())]
    header = [heading, "n", *(METRICS[metric][0] for metric in shown), *(COUNTS[count] for count in counts)]
    rows = [
        [name, scores["n"], *(figure(scores, metric) for metric in shown), *(scores.get(count, 0) for count in counts)]
        for name, scores in named.items()
    ]
    return Grid(title, header, rows)


def class_grid(title: str, scores: Scores) -> Grid:
    """Return the confusion matrix, with each class's scores beside its row."""
    confusion = scores["confusion"]
    *verdicts, no_verdict = next(iter(confusion.values()))
    if any(row[no_verdict] for row in confusion.values()):
        verdicts.append(no_verdict)
    rows = []
    for name, class_scores in scores["per_class"].items():
        counts = [confusion[name][verdict] for verdict in verdicts]
        rows.append([name, *counts, *(figure(class_scores, metric) for metric in ("precision", "recall", "f1"))])
    return Grid(title, ["Target", *(f"→ {verdict}" for verdict in verdicts), "Precision", "Recall", "F1"], rows)
