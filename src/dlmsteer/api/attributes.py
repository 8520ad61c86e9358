"""Making and opening attributes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from transformers import LogitsProcessor

from dlmsteer import defaults
from dlmsteer.api.model import Model
from dlmsteer.attributes.directions import fit_directions
from dlmsteer.attributes.fitting import fit_table
from dlmsteer.attributes.style import read_styles
from dlmsteer.config import Config, Name, Texts, listed
from dlmsteer.errors import InputError, check_number
from dlmsteer.integrations.attaching import Attachment
from dlmsteer.integrations.logit_bias import BiasProcessor, sparse_bias
from dlmsteer.integrations.steerer import host_config
from dlmsteer.io.corpus import Corpus, read_corpus
from dlmsteer.io.tables import in_sheet
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose
from dlmsteer.steering.attribute import Attribute, Steer, find_fitted, resolve_steering
from dlmsteer.steering.base import Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.swai import Scoring


def fit(
    corpus: Corpus,
    model: Model | Name = defaults.MODEL,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    sheet: str | None = None,
    bins: str | None = None,
    background: Corpus | None = None,
    min_docs: int = defaults.MIN_DOCS,
    exclude: Texts = (),
    alpha: float = Scoring.alpha,
    prior: str = Scoring.prior,
    score: str = Scoring.score,
    styles: Name | None = None,
) -> Attribute:
    """Count a corpus into an attribute. Given a model's name, this loads only its tokenizer.

    `corpus` is a file, a data frame, a folder per class, a mapping from class to texts, pairs of text and label, or,
    with a `background`, just texts. Only words and tokens that `min_docs` texts share are kept. `styles` is a TOML
    file that describes classes for rewriting, and is stored with them.
    """
    described = {} if styles is None else read_styles(Path(styles))
    vocabulary, scoring = _vocabulary(model), Scoring(alpha=alpha, prior=prior, score=score)
    table = fit_table(
        in_sheet(corpus, sheet),
        vocabulary,
        scoring,
        text_column=text_column,
        label_column=label_column,
        bins=bins,
        background=background,
        min_docs=min_docs,
        exclude=listed(exclude),
    )
    own = {choose(name, table.classes, "class"): each for name, each in described.items()}
    return Attribute(replace(table, styles=own), lambda: vocabulary)


def fit_activations(
    corpus: Corpus,
    model: Model,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    sheet: str | None = None,
    bins: str | None = None,
    max_texts: int = defaults.ACTIVATION_TEXTS,
    seed: int = 0,
) -> Attribute:
    """Fit the activation-steering baseline on up to `max_texts` texts of each class."""
    examples = read_corpus(in_sheet(corpus, sheet), text_column=text_column, label_column=label_column, bins=bins)
    return Attribute(fit_directions(examples, model._backbone, max_texts=max_texts, seed=seed))


def logits_processor(steer: Steering | str, model: Name, *, clip: float = Config.default("clip")) -> LogitsProcessor:
    """Return DLM-SWAI's constant bias, for the `generate` method of a causal `model` in transformers.

    `attach` adds the safeguards, and suits DiffusionGemma too, whose `generate` takes no plain list of processors.
    """
    check_number("clip", clip, 0)
    [steering] = resolve_steering(steer, _vocabulary(model))
    if not isinstance(steering, TokenBias):
        raise InputError("Only a score table can become a logits processor. Make one with `fit`.")
    return BiasProcessor(steering, clip, Backbone.paper_strength)


def load_attribute(name: Name, model: Model | Name | None = None) -> Attribute:
    """Open a saved attribute, or count a built-in one with the tokenizer of `model` or of the default model."""
    vocabulary = cache(lambda: _vocabulary(model or defaults.MODEL))
    return Attribute(find_fitted(os.fspath(name), vocabulary), vocabulary if model else None)


def _vocabulary(model: Model | Name) -> Vocabulary:
    return model._vocabulary if isinstance(model, Model) else load_vocabulary(os.fspath(model))


# Steering a model where another library or a server runs it.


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
