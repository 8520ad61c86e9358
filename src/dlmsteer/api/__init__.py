"""The functions and classes that `dlmsteer` exports. docs/python.md is their manual."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from transformers import LogitsProcessor

from dlmsteer import defaults
from dlmsteer.api.model import Model
from dlmsteer.api.model import Stream as Stream
from dlmsteer.api.remote import RemoteModel
from dlmsteer.attributes.directions import fit_directions
from dlmsteer.attributes.fitting import fit_table
from dlmsteer.attributes.score_table import Scoring
from dlmsteer.attributes.style import read_styles
from dlmsteer.config import Config, Name, Texts, build, listed
from dlmsteer.errors import InputError, check_number
from dlmsteer.integrations.attaching import Attachment
from dlmsteer.integrations.logit_bias import BiasProcessor, sparse_bias
from dlmsteer.integrations.steerer import host_config
from dlmsteer.io.corpus import Corpus, read_corpus
from dlmsteer.io.tables import in_sheet
from dlmsteer.io.writing import make_frame
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, parse_endpoint
from dlmsteer.steering.attribute import Attribute, Steer, find_fitted, resolve_steering
from dlmsteer.steering.base import Control as Control
from dlmsteer.steering.base import Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.tasks.base import Event as Event
from dlmsteer.tasks.base import Result
from dlmsteer.tasks.comparing import Comparison as Comparison
from dlmsteer.tasks.runs.journal import to_record
from dlmsteer.training.pairs import read_training_pairs
from dlmsteer.training.plans import RewriterPlan


def load(
    model: Name = defaults.MODEL,
    *,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    compile: bool = False,
    lazy: bool = False,
) -> Model:
    """Load a diffusion model, a masked or causal LM, or a trained denoiser from the Hub or a folder.

    With `lazy`, the weights load when they are first needed, so that a call's mistakes show before that wait.
    NAME@URL is a model behind an OpenAI-compatible endpoint, which can only generate.
    """
    name = os.fspath(model)
    hardware = {"device": device, "dtype": dtype, "device_map": device_map, "compile": compile}
    if parse_endpoint(name):
        return RemoteModel(name, hardware)
    loaded = Model(name, hardware)
    if not lazy:
        _ = loaded._backbone  # reading this loads the weights. The first call converts them, to the form that it needs
    return loaded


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
    vocabulary = _vocabulary(model)
    table = fit_table(
        in_sheet(corpus, sheet),
        vocabulary,
        Scoring(alpha=alpha, prior=prior, score=score),
        text_column=text_column,
        label_column=label_column,
        bins=bins,
        background=background,
        min_docs=min_docs,
        exclude=listed(exclude),
    )
    by_class = {choose(name, table.classes, "class"): style for name, style in described.items()}
    return Attribute(replace(table, styles=by_class), lambda: vocabulary)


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
    backbone = model._backbone.prepared(packed=False)
    return Attribute(fit_directions(examples, backbone, max_texts=max_texts, seed=seed))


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
    vocabulary = _vocabulary(model)
    return sparse_bias(resolve_steering(steer, vocabulary), vocabulary, clip, limit)


def train_rewriter(
    pairs: Any, output: Name, *, model: Name | None = None, device: str | None = None, **settings: Any
) -> None:
    """Teach a style from pairs, and write the adapter to the folder `output`, which `load` then opens.

    `pairs` is a table or frame with the columns before, after and perhaps style, or a list of such tuples.
    `model` is the rewriter to start from, by default the built-in one, or a masked LM that gets a new adapter.
    `settings` are epochs, max_minutes, learning_rate, batch_size, max_length, held_out, checkpoint_minutes and seed.
    Losses and samples go to the logger "dlmsteer", at the level INFO. A call that was cut off resumes.
    """
    from dlmsteer.training import rewriter
    from dlmsteer.training.loop import Observer

    plan = build(RewriterPlan, settings | {"base": str(model or "")})
    observer = Observer(log=logging.getLogger("dlmsteer").info)
    rewriter.train_rewriter(read_training_pairs(pairs), Path(output), plan, device, observer)


def to_frame(results: Iterable[Result], library: str = "polars") -> Any:
    """Return a "polars", "pandas" or "pyarrow" frame of results, with a run file's columns and the input's others."""
    rows = [to_record(result) for result in results]
    for row in rows:
        del row["version"]
    return make_frame(rows, library)


def _vocabulary(model: Model | Name) -> Vocabulary:
    return model._vocabulary if isinstance(model, Model) else load_vocabulary(os.fspath(model))
