"""The public functions and classes. docs/python.md is their manual."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import LogitsProcessor

from dlmsteer import defaults
from dlmsteer.attributes.corpus import Corpus, read_corpus
from dlmsteer.attributes.directions import fit_directions
from dlmsteer.attributes.fitting import fit_table
from dlmsteer.attributes.scores import Scoring
from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.loading import load_backbone, load_vocabulary
from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.errors import InputError, check_number
from dlmsteer.settings import Settings
from dlmsteer.steering.attribute import Attribute, Steer, find_fitted, resolve_steering
from dlmsteer.steering.autoregressive import BiasProcessor
from dlmsteer.steering.bans import word_bans
from dlmsteer.steering.base import Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.guidance import Guides
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.generation import Generation
from dlmsteer.tasks.infilling import Infilling
from dlmsteer.tasks.results import Result, make_requests
from dlmsteer.tasks.rewriting.task import Rewriting
from dlmsteer.tasks.running import Runner

__all__ = ["Attribute", "Model", "Result", "fit", "fit_activations", "load", "load_attribute", "logits_processor"]

Name = str | os.PathLike[str]
Texts = str | Iterable[str]


class Model:
    """A loaded model. Get one from `load`."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._guides = Guides()

    def __repr__(self) -> str:
        return f"Model({self._backbone.vocabulary.name!r})"

    def generate(
        self,
        prompts: Texts,
        *,
        steer: Steer = None,
        guide: Texts = (),
        ban: Texts = (),
        seed: int = 0,
        samples: int = 1,
        system: str | None = None,
        chat: bool | None = None,
        preset: str = "default",
        batch_size: int | None = None,
        trace: bool = False,
        **settings: Any,
    ) -> list[Result]:
        """Continue each prompt, or answer it if the model has a chat template.

        `steer` takes `attribute["class"]`, a string such as "sentiment=positive@0.5", or a list of them.
        `guide` takes a classifier and its label, as in "my-classifier=positive", or a list of them.
        `settings`, such as `max_new_tokens` and `temperature`, override the preset's.
        Results come in the order of prompts, then samples. A row that fails has an `error`, and the rest finish.
        """
        task = Generation(Runner(self._backbone, batch_size, trace), preset, settings, system=system, chat=chat)
        return self._run(task, prompts, steer, guide, ban, seed, samples)

    def rewrite(
        self,
        texts: Texts,
        *,
        steer: Steer = None,
        guide: Texts = (),
        keep: Texts = (),
        ban: Texts = (),
        mode: str = "auto",
        flip: bool | None = None,
        seed: int = 0,
        samples: int = 1,
        preset: str = "default",
        batch_size: int | None = None,
        trace: bool = False,
        **settings: Any,
    ) -> list[Result]:
        """Move each text toward the target. One that is already there comes back unchanged.

        `keep` protects words or regular expressions. `flip` lets claims be reversed, which by default only an
        attribute with the classes positive and negative may do.
        """
        runner = Runner(self._backbone, batch_size, trace)
        task = Rewriting(runner, preset, settings, mode=mode, keep=_listed(keep), flip=flip)
        return self._run(task, texts, steer, guide, ban, seed, samples)

    def infill(
        self,
        templates: Texts,
        *,
        steer: Steer = None,
        guide: Texts = (),
        ban: Texts = (),
        seed: int = 0,
        samples: int = 1,
        preset: str = "default",
        batch_size: int | None = None,
        trace: bool = False,
        **settings: Any,
    ) -> list[Result]:
        """Fill each `___` with a few tokens, and each `___{8}` with that many. A result's text is the whole."""
        task = Infilling(Runner(self._backbone, batch_size, trace), preset, settings)
        return self._run(task, templates, steer, guide, ban, seed, samples)

    def _run(
        self, task: Task, texts: Texts, steer: Steer, guide: Texts, ban: Texts, seed: int, samples: int
    ) -> list[Result]:
        steering = resolve_steering(steer, task.vocabulary) + self._guides.resolve(guide) + word_bans(_listed(ban))
        results = task.run(make_requests(_listed(texts), steering, seed, samples))
        return sorted(results, key=lambda result: (result.index, result.sample))


def load(
    model: Name = defaults.MODEL,
    *,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    compile: bool = False,
) -> Model:
    """Load a masked LM, LLaDA, Dream or a trained denoiser from the Hub or a folder, on the best hardware."""
    return Model(load_backbone(_vocabulary(model), device=device, dtype=dtype, device_map=device_map, compile=compile))


def fit(
    corpus: Corpus,
    model: Model | Name = defaults.MODEL,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    bins: str | None = None,
    background: Corpus | None = None,
    min_docs: int = 1,
    exclude: Texts = (),
    alpha: float = Scoring.alpha,
    prior: str = Scoring.prior,
    score: str = Scoring.score,
) -> Attribute:
    """Count a corpus into an attribute. Given a model's name, this loads only its tokenizer.

    `corpus` is a table, a folder per class, a mapping from class to texts, or, with a `background`, just texts.
    """
    table = fit_table(
        corpus,
        _vocabulary(model),
        Scoring(alpha=alpha, prior=prior, score=score),
        text_column=text_column,
        label_column=label_column,
        bins=bins,
        background=background,
        min_docs=min_docs,
        exclude=_listed(exclude),
    )
    return Attribute(table)


def fit_activations(
    corpus: Corpus,
    model: Model,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    bins: str | None = None,
    max_texts: int = defaults.ACTIVATION_TEXTS,
    seed: int = 0,
) -> Attribute:
    """Fit the activation-steering baseline on up to `max_texts` texts of each class."""
    examples = read_corpus(corpus, text_column=text_column, label_column=label_column, bins=bins)
    return Attribute(fit_directions(examples, model._backbone, max_texts=max_texts, seed=seed))


def logits_processor(steer: Steering | str, model: Name, *, clip: float = Settings.clip) -> LogitsProcessor:
    """Return the paper's bias for the `generate` method of `model`, an autoregressive transformers model."""
    check_number("clip", clip, 0)
    [steering] = resolve_steering(steer, _vocabulary(model))
    if not isinstance(steering, TokenBias):
        raise InputError("Only a score table can become a logits processor. Make one with `fit`.")
    return BiasProcessor(steering, clip, Backbone.paper_strength)


def load_attribute(name: Name, model: Model | Name = defaults.MODEL) -> Attribute:
    """Open a saved attribute, or count a built-in one with the model's tokenizer."""
    return Attribute(find_fitted(os.fspath(name), lambda: _vocabulary(model)))


def _vocabulary(model: Model | Name) -> Vocabulary:
    return model._backbone.vocabulary if isinstance(model, Model) else load_vocabulary(os.fspath(model))


def _listed(items: Texts) -> list[str]:
    return [items] if isinstance(items, str) else list(items)
