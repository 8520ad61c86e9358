"""From a task's options and a model's presets to the `Config` that runs."""

from typing import Any, Protocol

from dlmsteer.errors import InputError
from dlmsteer.options import presets
from dlmsteer.options.presets import FamilyPresets, Preset, Values
from dlmsteer.options.settings import MAX_NEW_TOKENS, SENTENCE_TOKENS, TIMING, Config
from dlmsteer.options.tasks import Options


class Traits(Protocol):
    """What presets need to know of a model."""

    process: str
    can_cache: bool
    block: int | None

    @property
    def presets(self) -> FamilyPresets: ...


def resolve(options: Options, model: Traits, task_defaults: Values | None = None) -> Config:
    """Lay the settings that were given over the model's preset, and refuse those that it would ignore."""
    given, process = options.given, model.process
    if process == "masked" and options.simplex:
        process, values = "simplex", _simplex_preset(options.chosen_preset, model.presets)
        options.refuse(("self_condition", "tta_details"), "This model was not trained as a simplex denoiser")
    else:
        values = _preset(options.chosen_preset, model, task_defaults or {})
    if options.samples > 1 and "temperature" in values:
        values["temperature"] = max(values["temperature"], presets.VARIED_TEMPERATURE)
    asked = [name for name in given if name != "simplex" or options.simplex]  # switched off, it asks nothing
    unusable = tuple(name for name in asked if process not in Config.about(name).processes)
    options.refuse(unusable, f"This model uses the {process} process")
    if model.block:
        _refuse_two_way_settings(options, model.block)
        values["cache"] = model.can_cache  # it is exact
    if "lookahead" in given:  # which asks for blocks that grow
        values.pop("whole_canvas", None)
    if process == "masked":
        if given.keys() & presets.REVISION:
            values |= presets.REVISION
        elif idle := [name for name in asked if Config.about(name).section == TIMING]:
            raise InputError(f"{min(idle)} acts on revision, which a masked model does only with --allocation.")
    config = Config(**{**values, "max_new_tokens": _length(options, values), **given})
    if options.refresh and not config.cache:
        raise InputError("refresh says how much of the cache to recompute, so it needs --cache.")
    if options.refresh_ahead is not None and not (config.cache and config.refresh):
        raise InputError("refresh_ahead limits what --refresh recomputes, so it needs --cache and --refresh.")
    if config.cache and not model.can_cache:
        raise InputError("This model does not support the cache. Use --no-cache.")
    return config


def _refuse_two_way_settings(options: Options, block: int) -> None:
    unusable = ("block_size", "lookahead", "whole_canvas", "refresh", "refresh_ahead", *presets.REVISION)
    if block == 1:
        unusable += ("steps", "order", "threshold", "eos_last")
    unit = "one token" if block == 1 else f"a block of {block} tokens"
    options.refuse(unusable, f"This model writes {unit} at a time and never looks ahead")


def _preset(preset: Preset, model: Traits, task_defaults: Values) -> dict[str, Any]:
    if preset.published:
        return dict(presets.PAPER[model.process])
    values = {**model.presets.default, **(model.presets.fast if preset.approximate else {})}
    if not model.can_cache:
        values.pop("cache", None)
    return {**values, **task_defaults}


def _simplex_preset(preset: Preset, family: FamilyPresets) -> dict[str, Any]:
    if family.simplex is None:
        raise InputError(
            "simplex needs a masked language model with no chat template, such as FacebookAI/roberta-base."
        )
    if preset.published:
        return {**presets.TTA, **family.simplex}
    own = {"max_new_tokens": family.default["max_new_tokens"], "int8": preset.approximate}
    return {**presets.SIMPLEX, **family.simplex, **own}


def _length(options: Options, preset: Values) -> int:
    """The preset's length gives way to a number of sentences, and to a least length that is over it."""
    if options.sentences:
        return min(MAX_NEW_TOKENS, options.min_new_tokens + SENTENCE_TOKENS * options.sentences)
    return max(preset.get("max_new_tokens", Config.default("max_new_tokens")), options.min_new_tokens)
