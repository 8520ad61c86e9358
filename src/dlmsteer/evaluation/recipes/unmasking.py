"""Whether steering changes the order of unmasking (DLM-SWAI, Appendix D.4), from a traced run and its baseline."""

import json
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from dlmsteer.evaluation.quality import Measures, mean_of_known
from dlmsteer.evaluation.statistics import estimate, mean
from dlmsteer.io.disk import read_text

Trace = Sequence[Mapping[str, Any]]  # an output's commits, in the order of unmasking

ORDER_METRICS = ("reordered", "cue_lead", "other_lead")


def compare_orders(run: Path, baseline: Path, cues: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """Score two runs of the same inputs. `cues` has the tokens that speak for each target."""
    rows = _rows(run)
    measures = [
        order_measures(row.get("trace") or (), plain.get("trace") or (), cues.get(row["target"], ()))
        for row, plain in zip(rows, _rows(baseline), strict=True)
    ]
    statistics = {metric: mean([row[metric] for row in measures]) for metric in ORDER_METRICS}
    return {"n": len(rows)} | estimate(statistics, [row["input"] for row in rows], shares=["reordered"])


def _rows(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_text(run).split("\n") if line]


def order_measures(steered: Trace, plain: Trace, cues: Collection[str]) -> Measures:
    """Say whether the traces first part in a position, and how many steps earlier their shared tokens unmask.

    Until they part, both have the same canvas. So only the steering can have chosen the other position.
    """
    reordered = False
    for ours, theirs in zip(steered, plain, strict=False):
        reordered = ours["position"] != theirs["position"]
        if reordered or ours["token"] != theirs["token"]:
            break
    leads = _leads(steered, plain)
    return {
        "reordered": reordered,
        "cue_lead": mean_of_known(lead for token, lead in leads if token in cues),
        "other_lead": mean_of_known(lead for token, lead in leads if token not in cues),
    }


def _leads(steered: Trace, plain: Trace) -> list[tuple[str, int]]:
    """Align two texts, and return each shared token with how many of the shared tokens it has overtaken."""
    texts = [sorted(trace, key=lambda commit: commit["position"]) for trace in (steered, plain)]
    ours, theirs = ([commit["token"] for commit in text] for text in texts)
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    shared = [(texts[0][i + n], texts[1][j + n]) for i, j, size in blocks for n in range(size) if ours[i + n].strip()]
    our_order = sorted(shared, key=lambda pair: pair[0]["step"])
    their_order = sorted(shared, key=lambda pair: pair[1]["step"])
    return [(pair[0]["token"], their_order.index(pair) - our_order.index(pair)) for pair in shared]
