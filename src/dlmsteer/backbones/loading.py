"""From a model's name or folder to its backbone, or to its vocabulary alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.denoiser import KEY, Denoiser
from dlmsteer.backbones.dream import Dream
from dlmsteer.backbones.hardware import pick_device, pick_dtype
from dlmsteer.backbones.llada import LLaDA
from dlmsteer.backbones.masked_lm import MaskedLM
from dlmsteer.backbones.quantising import QUANTISED, compile_feed_forward, storage_scheme
from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.errors import InputError, first_line, listing, require_extra
from dlmsteer.text.names import choose, fold

_FAMILIES: dict[str, type[Backbone]] = {"llada": LLaDA, "dream": Dream}


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn the many ways in which loading a checkpoint fails into one message."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"Cannot load the model {name}: there is no such folder.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot load the model {name}: {first_line(error)} "
            "Check the name and your connection, or give a local folder."
        ) from error


def _identify(name: str) -> tuple[type[Backbone], dict[str, Any]]:
    config, _ = transformers.PreTrainedConfig.get_config_dict(name)
    return _FAMILIES.get(str(config.get("model_type")).lower(), Denoiser if KEY in config else MaskedLM), config


def load_vocabulary(name: str) -> Vocabulary:
    with fetching(name):
        return Vocabulary(_identify(name)[0].load_tokenizer(name), name)


def load_backbone(
    vocabulary: Vocabulary,
    *,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    compile: bool = False,
) -> Backbone:
    """Load the weights that go with a vocabulary. They come second so that mistakes are caught before the wait."""
    name = vocabulary.name
    if device_map is not None:
        require_extra("accelerate", "gpu")
        if isinstance(device_map, str):
            device_map = choose(device_map, ("auto", "balanced", "balanced_low_0", "sequential"), "device map")
        if device is not None:
            raise InputError("Give either a device or a device map, not both.")
    target = pick_device(device)
    options: dict[str, Any] = {"dtype": pick_dtype(dtype, target), "device_map": device_map, "use_safetensors": True}
    if fold(str(dtype)) in QUANTISED:  # layer by layer as it loads, so that the whole need never fit
        require_extra("accelerate", "gpu")
        quantising = transformers.TorchAoConfig(storage_scheme(fold(str(dtype)), target))
        options |= {"quantization_config": quantising, "device_map": device_map or target}
    with fetching(name):
        family, config = _identify(name)
        module, report = family.load_module(name, config, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise InputError(
            f"{name} cannot predict masked tokens: it lacks the weights {listing(sorted(report['missing_keys']), 3)}. "
            "Choose a checkpoint that has its language-model head."
        )
    backbone = family(module if options["device_map"] is not None else module.to(target), vocabulary)
    if compile:
        compile_feed_forward(backbone.layers)
    return backbone
