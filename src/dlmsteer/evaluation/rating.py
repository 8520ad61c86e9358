"""Blind rating sheets for people, and their scores (DLM-SWAI's Appendices D.3 and E)."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from dlmsteer.errors import InputError, check_number, listing
from dlmsteer.evaluation.samples import Sample, choice_groups
from dlmsteer.evaluation.statistics import fleiss_kappa
from dlmsteer.io.disk import read_text, require_new_folder
from dlmsteer.io.rows import cell_text
from dlmsteer.io.tables import read_table, without_totals
from dlmsteer.io.writing import new_workbook, write_text
from dlmsteer.names import fold

KEY, VERSION = "key.json", 1
_CELL_CHARACTERS = 32_767  # the most that a spreadsheet's cell holds


def export_sheets(
    samples: Sequence[Sample], folder: Path, *, raters: int, items: int | None, forced: bool, seed: int
) -> int:
    """Write one sheet per rater, with the same texts in different orders, and a key. Return the number of texts."""
    check_number("raters", raters, 1, 100, whole=True)
    if items is not None:
        check_number("items", items, 1, whole=True)
    classes = sorted({fold(sample.target): sample.target for sample in samples if sample.target}.values())
    if len(classes) < 2 or not all(sample.target for sample in samples):
        raise InputError("Rating needs a target in every row, and runs toward at least two classes.")
    groups = choice_groups(samples, classes) if forced else [[number] for number in range(len(samples))]
    groups = [group for group in groups if all(samples[number].usable for number in group)]
    rng = random.Random(seed)
    groups = rng.sample(groups, min(items or len(groups), len(groups)))
    chosen = [number for group in groups for number in group]
    codes = dict(zip(chosen, rng.sample(range(1, len(chosen) + 1), len(chosen)), strict=True))  # these hide the order
    texts = {number: samples[number].whole_text.strip() for number in chosen}
    if any(len(text) > _CELL_CHARACTERS for text in texts.values()):
        raise InputError(f"A text is longer than the {_CELL_CHARACTERS:,} characters that a spreadsheet's cell holds.")
    require_new_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    task = f"Rate each text as one of: {', '.join(classes)}. Overlook garbled or repeated words."
    task += " Within a set, use each rating once." if forced else ""
    for rater in range(1, raters + 1):
        rows = []
        for set_number, group in enumerate(rng.sample(groups, len(groups)), 1):
            rows += [(codes[number], set_number, texts[number]) for number in rng.sample(group, len(group))]
        _write_sheet(folder / f"rater-{rater}.xlsx", task, rows)
    key = {"version": VERSION, "classes": classes, "targets": {codes[n]: samples[n].target for n in chosen}}
    (folder / KEY).write_text(json.dumps(key, indent=1), encoding="utf-8")
    return len(chosen)


def _write_sheet(path: Path, task: str, rows: Sequence[tuple[int, int, str]]) -> None:
    with new_workbook(path) as book:
        sheet = book.add_worksheet("Ratings")
        write_text(sheet, 0, 0, task)
        sheet.write_row(2, 0, ["item", "set", "text", "rating"], book.add_format({"bold": True}))
        for line, (item, group, text) in enumerate(rows, 3):
            sheet.write_row(line, 0, [item, group])
            write_text(sheet, line, 2, text)
        sheet.set_column(2, 2, 100, book.add_format({"text_wrap": True}))
        sheet.set_column(3, 3, 16)
        sheet.freeze_panes(3, 0)


def score_sheets(folder: Path) -> dict[str, Any]:
    """Return each rater's accuracy over the texts they rated, and Fleiss' κ over those that all of them rated."""
    try:
        key = json.loads(read_text(folder / KEY))
        classes = key["classes"]
        targets = key["targets"]  # by item
    except (FileNotFoundError, json.JSONDecodeError, KeyError):
        raise InputError(f"{folder} has no readable {KEY}. Give the folder that `rating export` wrote.") from None
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".xlsx", ".csv", ".tsv"))
    sheets = {path.name: _read_sheet(path, classes, targets) for path in files if not path.name.startswith(("~", "."))}
    sheets = {name: ratings for name, ratings in sheets.items() if ratings}
    if not sheets:
        raise InputError(f"No sheet in {folder} has a rating yet. Put the filled sheets there.")

    def accuracy(ratings: dict[str, str], wanted: Sequence[str]) -> float | None:
        """Return the share of right ratings among the items whose target is one of the `wanted` classes."""
        items = [item for item in ratings if fold(targets[item]) in map(fold, wanted)]
        return fmean(fold(ratings[item]) == fold(targets[item]) for item in items) if items else None

    shared = [item for item in targets if all(item in ratings for ratings in sheets.values())]
    votes = [[sum(ratings[item] == name for ratings in sheets.values()) for name in classes] for item in shared]
    raters = {
        name: {
            "rated": len(ratings),
            "blank": len(targets) - len(ratings),
            "accuracy": accuracy(ratings, classes),
            "per_class": {label: accuracy(ratings, [label]) for label in classes},
        }
        for name, ratings in sheets.items()
    }
    return {"raters": raters, "fleiss_kappa": fleiss_kappa(votes), "rated_by_all": len(shared)}


def _read_sheet(path: Path, classes: Sequence[str], targets: dict[str, str]) -> dict[str, str]:
    """Return the class that a rater gave each item. E will do for elementary, if no other class starts that way."""
    table = read_table(path, ["item", "rating"])
    item_column = table.find(["item"])
    rating_column = table.find(["rating"])
    if not (item_column and rating_column):
        raise InputError(f"{path} needs the columns item and rating. Its columns are: {listing(table.columns)}.")
    ratings = {}
    for row in without_totals(table):
        item = cell_text(row.get(item_column))
        typed = fold(cell_text(row.get(rating_column)))
        if item not in targets or item in ratings:
            raise InputError(f"{path}: the item {item!r} is repeated or not in the key. Restore the item column.")
        if not typed:
            continue
        exact = [name for name in classes if fold(name) == typed]
        meant = exact or [name for name in classes if fold(name).startswith(typed)]
        if len(meant) != 1:
            raise InputError(f"{path}, item {item}: the rating {typed!r} must be one of {listing(classes)}.")
        ratings[item] = meant[0]
    return ratings
