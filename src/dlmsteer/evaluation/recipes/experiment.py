"""`dlmsteer.experiment`: a recipe of one task, written and run in Python."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlmsteer import Model, defaults
from dlmsteer.config import Name
from dlmsteer.errors import InputError, require_extra
from dlmsteer.evaluation.recipes.recipe import Keys, ModelSpec, Recipe, TaskSpec, partition

if TYPE_CHECKING:
    from dlmsteer.evaluation.recipes.report import Report


def experiment(
    corpus: Name, methods: Keys, *, output: Name = "runs", model: Model | Name | None = None, **keys: Any
) -> "Report":
    """Compare steering methods on a file of labelled texts, and write the report into the folder `output`.

    Each of the `methods` is "none", "prompt", "bias" or "activation", your own function or class, or a mapping of a
    recipe's keys for a method, such as {"strength": 1.0}. `keys` are a recipe's for a task, such as `sources`, `judge`,
    `text_column` and `label_column`, or for the top level, such as `seed`.
    Any other, such as `preset`, applies to every method.
    Progress goes to the logger "dlmsteer", at the level INFO. A second call does only what is missing.
    """
    require_extra("matplotlib", "eval")
    from dlmsteer.evaluation.recipes.execution import run_recipe
    from dlmsteer.evaluation.recipes.report import Report, check_report_folder, write_report

    if not isinstance(corpus, str | os.PathLike):
        raise InputError("An experiment reads its corpus from a file. Save it as CSV, and give the file's name.")
    if not (isinstance(methods, Mapping) and methods):
        raise InputError('Give the methods by name, as in {"unsteered": "none", "DLM-SWAI": "bias", "mine": function}.')
    path = Path(corpus).expanduser()
    if not path.exists():
        raise InputError(f"There is no corpus {path}. Give a table with the columns text and label.")
    task, keys = partition(keys, TaskSpec)
    if keys.keys() & {"models", "tasks"}:
        raise InputError("This runs one task on one `model`. For several, write a recipe for `dlmsteer experiment`.")
    top_level, shared = partition(keys, Recipe)
    by_name = {name: method if isinstance(method, Mapping) else {"steer": method} for name, method in methods.items()}
    loaded = model if isinstance(model, Model) else None
    model_name = model.name if isinstance(model, Model) else os.fspath(model or defaults.MODEL)
    if model_name == str(defaults.REWRITER_FOLDER):  # which would stand in the table's caption
        model_name = defaults.DIFFUSION
    top_level["tasks"] = {path.stem: TaskSpec(corpus=str(path), **task)}
    top_level["methods"] = {name: {**shared, **method} for name, method in by_name.items()}
    recipe = Recipe(models=[ModelSpec(name=model_name)], **top_level)
    folder = Path(output)
    check_report_folder(folder)
    results = run_recipe(recipe, folder, [Path()], None, logging.getLogger("dlmsteer").info, loaded=loaded)
    write_report(results, folder)
    return Report(results, folder)
