"""Steering a model where another library or a server runs it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dlmsteer import defaults
from dlmsteer.api.keywords import Name
from dlmsteer.integrations.attaching import Attachment
from dlmsteer.integrations.guest import host_config
from dlmsteer.integrations.logit_bias import sparse_bias
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.options.settings import Config
from dlmsteer.steering.attribute import Steer, resolve_steering


@contextmanager
def attach(
    model_or_pipeline: Any,
    steer: Steer,
    *,
    tokenizer: Any = None,
    pace: float | None = None,
    floor: float | None = None,
    clip: float | None = None,
    layers: str | None = None,
) -> Iterator[Any]:
    """Within a `with`, steer a transformers model's `generate`, a transformers pipeline, or a diffusers text pipeline.

    `steer` and the settings are as in `Model.generate`. `tokenizer`, an object or a name, is needed only for a model
    that was not loaded from a place that has one. The host samples as it would, and is left as it was found.
    """
    config = host_config(pace=pace, floor=floor, clip=clip, layers=layers)
    attachment = Attachment(model_or_pipeline, tokenizer)
    with attachment.steered(resolve_steering(steer, attachment.vocabulary), config):
        yield model_or_pipeline


def logit_bias(
    steer: Steer, model: Name, *, limit: int = defaults.BIAS_TOKENS, clip: float = Config.default("clip")
) -> dict[int, float]:
    """Return score tables as an API's `logit_bias`, in the tokens of `model`, at the `limit` strongest cues."""
    vocabulary = load_vocabulary(os.fspath(model))
    return sparse_bias(resolve_steering(steer, vocabulary), vocabulary, clip, limit)
