"""From a model's name or folder to its backbone, or to its vocabulary alone."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from dlmsteer import defaults
from dlmsteer.digests import bytes_digest, digest, file_digest
from dlmsteer.errors import InputError, first_line, listing, require_extra
from dlmsteer.io.storage import cached_json
from dlmsteer.memory import reuse_freed_memory
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families import family_of, require_family
from dlmsteer.models.families.masked_lm import MaskedLM
from dlmsteer.models.families.rewriter import CHAT_TEMPLATE, Adapter, Rewriter
from dlmsteer.models.footprint import Plan, count_weights, plan_for
from dlmsteer.models.hardware import pick_device, pick_dtype
from dlmsteer.models.kernels import linear
from dlmsteer.models.kernels.fused import shrink_to_int8
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, fold

_QUANTISED = ("int8", "int4")
_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_WEIGHT_FILES = "model*.safetensors"
_OTHER_FILES = ("*config.json", "tokenizer.json", "*.jinja")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model")
_READ_WHOLE = 2**27  # bytes. To hash all of a large model would take minutes
_SAMPLED = 64  # values of each tensor


def load_vocabulary(name: str, *, to_write: bool = False) -> Vocabulary:
    """Load any model's tokenizer, which is enough to count a corpus. `to_write` refuses a model that we cannot run."""
    if name == defaults.DIFFUSION and not Path(name).is_dir():
        name = str(defaults.REWRITER_FOLDER)
    if adapter := Adapter.read(name):
        return _rewriter_vocabulary(adapter, name)
    with fetching(name):
        if Path(name).is_dir() and not _has(name, *_TOKENIZER_FILES):
            raise InputError(
                f"Cannot load the model {name}: it has no tokenizer. Save the tokenizer in that folder too."
            )
        if to_write and Path(name).is_dir() and not _has(name, "config.json"):
            raise InputError(f"Cannot load the model {name}: it has no config.json.")
        family = require_family(name, _config(name)) if to_write else family_of(name, _config(name))
        return Vocabulary((family or Backbone).load_tokenizer(name), name)


def load_backbone(
    vocabulary: Vocabulary,
    *,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    compile: bool = False,
) -> Backbone:
    """Load the weights that go with a vocabulary. They come second so that mistakes are caught before the wait."""
    adapter = Adapter.read(vocabulary.name)
    if adapter and (device_map is not None or fold(str(dtype)) in _QUANTISED):
        raise InputError("A rewriter is small, and loads whole on one device. Drop the device map or the --dtype.")
    if device_map is not None:
        require_extra("accelerate", "gpu")
        if isinstance(device_map, str):
            device_map = choose(device_map, _DEVICE_MAPS, "device map")
        if device is not None:
            raise InputError("Give either a device or a device map, not both.")
    target = pick_device(device)
    may_round = fold(str(dtype or "auto")) == "auto" and not compile  # the user left the precision to us
    plan = None if adapter or device_map is not None else _plan(vocabulary.name, target, dtype, may_round)
    if plan:
        plan.require(plan.default)
        if target.type != "cpu" and not plan.default.is_exact:
            dtype = plan.default.kind
    converts_later = may_round and target.type == "cpu"  # a run in int8 never needs the model in `dtype`
    backbone = _load(vocabulary, target, dtype, device_map, converts_later)
    if converts_later and not (plan or adapter or device_map):  # the Hub gave no headers, but nothing is converted yet
        plan = _plan(vocabulary.name, target, dtype, may_round)
    backbone.plan = plan
    if backbone.needs_int8:
        backbone.presets = replace(backbone.presets, default={**backbone.presets.default, "int8": True})
    if compile:
        _compile_feed_forward(backbone.layers)
    else:
        backbone.packer = linear.half if may_round else linear.exact
    return backbone


def _plan(name: str, device: torch.device, dtype: str | None, may_round: bool) -> Plan | None:
    """Choose the forms of a checkpoint's weights. One that is quantised already, or unreadable, loads as it is."""
    with fetching(name):
        config = _config(name)
        may_convert = may_round and not require_family(name, config).has_own_loop
        if config.get("quantization_config"):
            return None
        weights = count_weights(name, checkpoint_folder(name))
    computed_in = pick_dtype(dtype, device)
    return weights and plan_for(name, weights, device, computed_in, asked=fold(str(dtype)), may_convert=may_convert)


def _load(
    vocabulary: Vocabulary, device: torch.device, dtype: str | None, device_map: object, converts_later: bool
) -> Backbone:
    backbone: Backbone
    if adapter := Adapter.read(vocabulary.name):
        backbone = _load_rewriter(adapter, vocabulary, device, pick_dtype(dtype, device), converts_later)
    else:
        backbone = _load_checkpoint(vocabulary, device, dtype, device_map, converts_later)
    if device.type == "cpu":
        reuse_freed_memory()
    return backbone


def _load_checkpoint(
    vocabulary: Vocabulary, device: torch.device, dtype: str | None, device_map: object, converts_later: bool
) -> Backbone:
    """Load a checkpoint as its family does. If it `converts_later`, the weights are only mapped, in their own dtype."""
    name = vocabulary.name
    wanted_dtype = pick_dtype(dtype, device)
    options: dict[str, Any] = {"device_map": device_map, "use_safetensors": True, "output_loading_info": True}
    if fold(str(dtype)) in _QUANTISED:  # layer by layer as it loads, so that the whole need never fit
        require_extra("accelerate", "gpu")
        options["quantization_config"] = transformers.TorchAoConfig(storage_scheme(fold(str(dtype)), device))
        options["device_map"] = device_map or device
    with fetching(name):
        config = _config(name)
        family = require_family(name, config)
        if "quantization_config" in options and config.get("quantization_config"):
            raise InputError(f"{name} is quantised already. Drop --dtype {dtype}.")
        is_mapped = converts_later and not (device_map or config.get("quantization_config"))
        module, report = family.load_module(name, config, dtype="auto" if is_mapped else wanted_dtype, **options)
    if report["missing_keys"]:
        raise InputError(
            f"{name} cannot predict tokens: it lacks the weights {listing(sorted(report['missing_keys']), 3)}. "
            "Choose a checkpoint that has its language-model head."
        )
    backbone = family(module if options["device_map"] is not None else module.to(device), vocabulary)
    backbone.digest = checkpoint_digest(name)
    backbone.files = weight_files(name)
    if is_mapped:
        backbone.dtype = wanted_dtype
        backbone.reload = partial(_reload, family, name, config, backbone.files)
    return backbone


def _reload(family: type[Backbone], name: str, config: Mapping[str, Any], files: object, dtype: torch.dtype) -> Any:
    """Load the weights again, or return None if they are no longer the `files` that were loaded."""
    with suppress(OSError, ValueError), _without_progress_bars():
        if weight_files(name) == files:
            module = family.load_module(name, config, dtype=dtype, use_safetensors=True, local_files_only=True)
            return module.requires_grad_(False)
    return None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide transformers' bar, which a conversion would else draw anew for each stage."""
    set_hook = transformers.utils.logging.set_tqdm_hook
    previous = set_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        set_hook(previous)


def load_compact(vocabulary: Vocabulary, device: str | None) -> Backbone:
    """Load a helper. On a CPU that can, it is kept only in int8, which takes a quarter of the memory and less time."""
    target = pick_device(device)
    if target.type != "cpu" or not linear.cpu_can_pack():
        return load_backbone(vocabulary, device=device).prepared(packed=False)
    if not Adapter.read(vocabulary.name) and (plan := _plan(vocabulary.name, target, "int8", may_round=False)):
        plan.require(plan.int8)
    load = partial(_load, vocabulary, target, "bfloat16", device_map=None, converts_later=False)
    backbone = load()
    with _without_progress_bars():
        shrink_to_int8(backbone.module, lambda: load().module, backbone.int8_weights(), fuse=backbone.can_cache)
    compact = backbone.with_packed(backbone.module)
    compact.stores_prefixes = compact.block == 1 and compact.can_cache
    return compact


def storage_scheme(dtype: str, device: torch.device) -> Any:
    """Return torchao's config for holding the weights in eight or four bits, which saves memory."""
    require_extra("torchao", "gpu")
    from torchao import quantization

    if dtype == "int8":
        return quantization.Int8WeightOnlyConfig()
    if device.type != "cuda":
        raise InputError("int4 needs a CUDA device. Try --dtype int8.")
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError("int4 needs a card that computes in bfloat16, from Ampere on. Try --dtype int8.")
    return quantization.Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d")


def _compile_feed_forward(layers: torch.nn.ModuleList) -> None:
    """Apply `torch.compile` to each layer's MLP. Attention is left, since its cache changes shape at every step."""
    for layer in layers:
        for name, part in layer.named_children():
            if name in ("mlp", "intermediate", "output"):
                part.compile(dynamic=True)


def _load_rewriter(
    adapter: Adapter, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype, converts_later: bool
) -> Rewriter:
    """Load the base, to which the adapter is added in float32 before any conversion, so that it runs as the base would.

    If it `converts_later`, so is the adapter added later, and not at all where the cache has the converted weights.
    """
    module = _base_module(adapter)
    if converts_later:
        rewriter = Rewriter(module, vocabulary)
        rewriter.unmerged.append(adapter.merge_into)
    else:
        adapter.merge_into(module)
        rewriter = Rewriter(module.to(device, dtype), vocabulary)
    rewriter.styles = adapter.styles
    rewriter.head = adapter.head
    rewriter.dtype = dtype
    rewriter.files = weight_files(adapter.base, adapter.revision)
    base_digest = checkpoint_digest(adapter.base, adapter.revision)
    rewriter.digest = digest(base_digest, *map(file_digest, sorted(Path(vocabulary.name).glob("*.safetensors"))))
    return rewriter


def load_rewriter_base(name: str, device: torch.device) -> tuple[Rewriter, Adapter]:
    """Return a model to train and its adapter, not merged. `name` is a rewriter's folder, or a masked LM with none."""
    adapter = Adapter.read(name)
    if adapter is None:
        with fetching(name):
            if require_family(name, _config(name)) is not MaskedLM:
                raise InputError(f"A rewriter starts from another rewriter or a masked LM, and {name} is neither.")
        is_folder = Path(name).is_dir()
        revision = None if is_folder else checkpoint_folder(name).name  # the Hub's cache names it by its commit
        adapter = Adapter(str(Path(name).resolve()) if is_folder else name, revision, styles=(), layers={})
    reuse_freed_memory()
    return Rewriter(_base_module(adapter).to(device), _rewriter_vocabulary(adapter, name)), adapter


def _rewriter_vocabulary(adapter: Adapter, name: str) -> Vocabulary:
    with fetching(adapter.base):
        tokenizer = Rewriter.load_tokenizer(adapter.base, revision=adapter.revision)
    tokenizer.chat_template = CHAT_TEMPLATE
    return Vocabulary(tokenizer, name)


def _base_module(adapter: Adapter) -> Any:
    options = {"revision": adapter.revision, "dtype": torch.float32, "use_safetensors": True}
    with fetching(adapter.base):
        return Rewriter.load_module(adapter.base, {}, **options)


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn the many ways in which loading a checkpoint fails into one message."""
    is_folder = Path(name).is_dir()
    if name.startswith((".", "/", "~")) and not is_folder:
        raise InputError(f"Cannot load the model {name}: there is no such folder.")
    if is_folder and not _has(name, "config.json") and _has(name, "*checkpoint.safetensors*"):
        raise InputError(f"Cannot load the model {name}: its training is unfinished. Repeat the command that began it.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        remedy = "that its files are all there" if is_folder else "the name and your connection, or give a local folder"
        raise InputError(f"Cannot load the model {name}: {first_line(error)} Check {remedy}.") from error


def refuse_diffusion(name: str) -> None:
    """Refuse a diffusion model as a judge. transformers would blame its own version, or misread the checkpoint."""
    family = family_of(name, _config(name))
    if family and not family.can_judge:
        raise InputError(f"{name} is a diffusion model, which can write texts but cannot judge or measure them.")


def _has(folder: str, *patterns: str) -> bool:
    return any(any(Path(folder).glob(pattern)) for pattern in patterns)


def _config(name: str) -> dict[str, Any]:
    return transformers.PreTrainedConfig.get_config_dict(name)[0]


def checkpoint_folder(name: str, revision: str | None = None) -> Path:
    """Return where the files of a model that has been loaded lie."""
    return Path(transformers.utils.cached_file(name, "config.json", revision=revision, local_files_only=True)).parent


def checkpoint_digest(name: str, revision: str | None = None) -> str:
    """Hash the weights, the config, the tokenizer and the chat template. Large files of weights are only sampled."""
    folder = checkpoint_folder(name, revision)
    paths = sorted(path for pattern in (_WEIGHT_FILES, *_OTHER_FILES) for path in folder.glob(pattern))
    large = [path for path in paths if path.suffix == ".safetensors" and path.stat().st_size > _READ_WHOLE]
    key = ["sampled digest", weight_files(name, revision)]  # it is cached, since even the samples take seconds
    sampled = cached_json("derived", key, lambda: sampled_digest(large)) if large else sampled_digest([])
    return digest([file_digest(path) for path in paths if path not in large], sampled)


def weight_files(name: str, revision: str | None = None) -> list[tuple[str, int, int, int]]:
    """Return the path, size, mtime and ctime of each file of weights. They tell of an edit that sampling may miss.

    A copy can keep the size and the mtime of the file that it replaces, but no program can set the ctime.
    """
    paths = sorted(checkpoint_folder(name, revision).glob(_WEIGHT_FILES))
    statuses = {str(path.resolve()): path.stat() for path in paths}
    return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses.items()]


def sampled_digest(weights: Iterable[Path]) -> str:
    """Hash values from all through each tensor."""

    def samples() -> Iterable[bytes]:
        for path in weights:
            with safe_open(path, "pt") as file:
                for key in sorted(file.keys()):
                    values = file.get_tensor(key).flatten()
                    yield values[:: 1 + len(values) // _SAMPLED].float().numpy().tobytes()

    return bytes_digest(samples())
