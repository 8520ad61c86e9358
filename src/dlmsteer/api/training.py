"""Training from Python."""

import logging
from pathlib import Path
from typing import Any

from dlmsteer.config import Name
from dlmsteer.training.pairs import read_training_pairs
from dlmsteer.training.plans import RewriterPlan


def train_rewriter(
    pairs: Any,
    output: Name,
    *,
    model: Name | None = None,
    epochs: float = RewriterPlan.epochs,
    max_minutes: float | None = None,
    learning_rate: float | None = RewriterPlan.learning_rate,
    batch_size: int = RewriterPlan.batch_size,
    max_length: int = RewriterPlan.max_length,
    held_out: float = RewriterPlan.held_out,
    checkpoint_minutes: float = RewriterPlan.checkpoint_minutes,
    seed: int = 0,
    device: str | None = None,
) -> None:
    """Teach a style from pairs, and write the adapter to the folder `output`, which `load` then opens.

    `pairs` is a table or frame with the columns before, after and perhaps style, or a list of such tuples.
    `model` is the rewriter to start from, by default the built-in one, or a masked LM that gets a new adapter.
    Losses and samples go to the logger "dlmsteer", at the level INFO. A call that was cut off resumes.
    """
    from dlmsteer.training import rewriter
    from dlmsteer.training.loop import Observer

    plan = RewriterPlan(
        base=str(model or ""),
        epochs=epochs,
        max_minutes=max_minutes,
        learning_rate=learning_rate,
        batch_size=batch_size,
        max_length=max_length,
        held_out=held_out,
        checkpoint_minutes=checkpoint_minutes,
        seed=seed,
    )
    observer = Observer(log=logging.getLogger("dlmsteer").info)
    rewriter.train_rewriter(read_training_pairs(pairs), Path(output), plan, device, observer)
