"""From a model's name or folder to its backbone, or to its vocabulary alone."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from dlmsteer.digests import bytes_digest, digest, file_digest
from dlmsteer.errors import InputError, first_line, listing, require_extra
from dlmsteer.io.storage import cached_json
from dlmsteer.memory import reuse_freed_memory
from dlmsteer.models.adapters import WEIGHTS, Adapter
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.causal import CausalLM
from dlmsteer.models.families.masked_lm import MaskedLM
from dlmsteer.models.families.registry import family_of, require_family
from dlmsteer.models.families.rewriter import CHAT_TEMPLATE, Rewriter
from dlmsteer.models.hardware import pick_device, pick_dtype
from dlmsteer.models.kernels import linear
from dlmsteer.models.kernels.fused import shrink_to_int8
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, fold

# Telling one checkpoint from another, by its files.

_FILES = ("model*.safetensors", "*config.json", "tokenizer.json", "*.jinja")
_READ_WHOLE = 2**27  # bytes. To read all of a large model would take minutes
_SAMPLED = 64  # values of each tensor


def checkpoint_folder(name: str, revision: str | None = None) -> Path:
    """Return where the files of a model that has been loaded lie."""
    return Path(transformers.utils.cached_file(name, "config.json", revision=revision, local_files_only=True)).parent


def checkpoint_digest(name: str, revision: str | None = None) -> str:
    """Hash the weights, the config, the tokenizer and the chat template."""
    paths = sorted(path for pattern in _FILES for path in checkpoint_folder(name, revision).glob(pattern))
    large = [path for path in paths if path.suffix == ".safetensors" and path.stat().st_size > _READ_WHOLE]
    # Samples lie all through the files, so to take them is seconds of a start.
    key = ["sampled digest", weight_files(name, revision)]
    sampled = cached_json("derived", key, lambda: sampled_digest(large)) if large else sampled_digest([])
    return digest([file_digest(path) for path in paths if path not in large], sampled)


def weight_files(name: str, revision: str | None = None) -> list[tuple[str, int, int, int]]:
    """Return each one's path, size, mtime and ctime. They tell of an edit that the digest's samples may miss.

    A copy can keep the size and the mtime of the file that it replaces, but no program can set the ctime.
    """
    found = {str(path.resolve()): path.stat() for path in sorted(checkpoint_folder(name, revision).glob(_FILES[0]))}
    return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in found.items()]


def sampled_digest(weights: Iterable[Path]) -> str:
    """Hash values from all through each tensor."""

    def samples() -> Iterable[bytes]:
        for path in weights:
            with safe_open(path, "pt") as file:
                for key in sorted(file.keys()):
                    values = file.get_tensor(key).flatten()
                    yield values[:: 1 + len(values) // _SAMPLED].float().numpy().tobytes()

    return bytes_digest(samples())


# What `--dtype int8`, `--dtype int4` and `--compile` do to a model as it loads.

QUANTISED = ("int8", "int4")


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


def compile_feed_forward(layers: torch.nn.ModuleList) -> None:
    """Attention stays as it is, since its cache changes shape at every step."""
    for layer in layers:
        for name, part in layer.named_children():
            if name in ("mlp", "intermediate", "output"):
                part.compile(dynamic=True)


_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model")


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn the many ways in which loading a checkpoint fails into one message."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"Cannot load the model {name}: there is no such folder.")
    is_folder = Path(name).is_dir()
    if is_folder and not _has(name, "config.json") and _has(name, "*checkpoint.safetensors*"):
        raise InputError(f"Cannot load the model {name}: its training is unfinished. Repeat the command that began it.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        remedy = (
            "Check that its files are all there"
            if is_folder
            else "Check the name and your connection, or give a local folder"
        )
        raise InputError(f"Cannot load the model {name}: {first_line(error)} {remedy}.") from error


def _has(folder: str, *patterns: str) -> bool:
    return any(any(Path(folder).glob(each)) for each in patterns)


def _config(name: str) -> dict[str, Any]:
    return transformers.PreTrainedConfig.get_config_dict(name)[0]


def refuse_diffusion(name: str) -> None:
    """transformers would blame its own version for such a checkpoint, or read it as what it is not."""
    if (family := family_of(name, _config(name))) and not issubclass(family, CausalLM | MaskedLM):
        raise InputError(f"{name} is a diffusion model, which can write texts but cannot judge or measure them.")


def load_vocabulary(name: str, *, to_write: bool = False) -> Vocabulary:
    """Any model's tokenizer can count a corpus. `to_write` refuses a model that we cannot run."""
    if adapter := Adapter.read(name):
        return _rewriter_vocabulary(adapter, name)
    with fetching(name):
        if Path(name).is_dir() and not _has(name, *_TOKENIZER_FILES):
            raise InputError(
                f"Cannot load the model {name}: it has no tokenizer. Save the tokenizer in that folder too."
            )
        if to_write and Path(name).is_dir() and not _has(name, "config.json"):
            raise InputError(f"Cannot load the model {name}: it has no config.json.")
        family = (require_family if to_write else family_of)(name, _config(name))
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
    name = vocabulary.name
    if adapter := Adapter.read(name):
        if device_map is not None or fold(str(dtype)) in QUANTISED:
            raise InputError("A rewriter is small, and loads whole on one device. Drop the device map or the --dtype.")
        return _load_rewriter(adapter, vocabulary, pick_device(device), dtype, compile)
    if device_map is not None:
        require_extra("accelerate", "gpu")
        if isinstance(device_map, str):
            device_map = choose(device_map, ("auto", "balanced", "balanced_low_0", "sequential"), "device map")
        if device is not None:
            raise InputError("Give either a device or a device map, not both.")
    target, is_open = pick_device(device), fold(str(dtype or "auto")) == "auto" and not compile
    options: dict[str, Any] = {"dtype": pick_dtype(dtype, target), "device_map": device_map, "use_safetensors": True}
    if fold(str(dtype)) in QUANTISED:  # layer by layer as it loads, so that the whole need never fit
        require_extra("accelerate", "gpu")
        quantising = transformers.TorchAoConfig(storage_scheme(fold(str(dtype)), target))
        options |= {"quantization_config": quantising, "device_map": device_map or target}
    with fetching(name):
        family = require_family(name, config := _config(name))
        if "quantization_config" in options and config.get("quantization_config"):
            raise InputError(f"{name} is quantised already. Drop --dtype {dtype}.")
        # On a CPU, weights in their own dtype are only mapped, and int8 is made from those.
        is_mapped = is_open and target.type == "cpu" and not (device_map or config.get("quantization_config"))
        own = {"dtype": "auto"} if is_mapped else {}
        module, report = family.load_module(name, config, output_loading_info=True, **options | own)
    if report["missing_keys"]:
        raise InputError(
            f"{name} cannot predict tokens: it lacks the weights {listing(sorted(report['missing_keys']), 3)}. "
            "Choose a checkpoint that has its language-model head."
        )
    backbone = family(module if options["device_map"] is not None else module.to(target), vocabulary)
    backbone.digest, backbone.files = checkpoint_digest(name), weight_files(name)
    if is_mapped:
        backbone.dtype, backbone.reload = options["dtype"], partial(_reload, family, name, config, backbone.files)
    _tune(backbone, target, is_open=is_open, compile=compile)
    return backbone


def _tune(backbone: Backbone, device: torch.device, *, is_open: bool, compile: bool) -> None:
    """Choose its fast path. `is_open` says that the user left the precision to us."""
    if device.type == "cpu":
        reuse_freed_memory()
    if compile:
        compile_feed_forward(backbone.layers)
    else:
        backbone.packer = linear.half if is_open else linear.exact


def _rewriter_vocabulary(adapter: Adapter, name: str) -> Vocabulary:
    with fetching(adapter.base):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            adapter.base, revision=adapter.revision, trust_remote_code=False
        )
    tokenizer.chat_template = CHAT_TEMPLATE
    return Vocabulary(tokenizer, name)


def _base_module(adapter: Adapter) -> Any:
    with fetching(adapter.base):
        return MaskedLM.load_module(
            adapter.base, {}, revision=adapter.revision, dtype=torch.float32, use_safetensors=True
        )


def _load_rewriter(
    adapter: Adapter, vocabulary: Vocabulary, device: torch.device, dtype: str | None, compile: bool
) -> Rewriter:
    """Merge the adapter in float32, before any conversion, so that the model runs as its base would."""
    module = _base_module(adapter)
    adapter.merge_into(module)
    is_open = fold(str(dtype or "auto")) == "auto" and not compile
    converts_later = is_open and device.type == "cpu"  # a run in int8 never needs the model in `dtype`
    rewriter = Rewriter(module if converts_later else module.to(device, pick_dtype(dtype, device)), vocabulary)
    rewriter.styles = adapter.styles
    rewriter.dtype = pick_dtype(dtype, device)
    rewriter.files = weight_files(adapter.base, adapter.revision)
    rewriter.digest = digest(
        checkpoint_digest(adapter.base, adapter.revision), file_digest(Path(vocabulary.name) / WEIGHTS)
    )
    _tune(rewriter, device, is_open=is_open, compile=compile)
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


def _reload(family: type[Backbone], name: str, config: Mapping[str, Any], files: object, dtype: torch.dtype) -> Any:
    """Return None if the weights are no longer the `files` that were loaded."""
    with suppress(OSError, ValueError):
        if weight_files(name) == files:
            module = family.load_module(name, config, dtype=dtype, use_safetensors=True, local_files_only=True)
            return module.requires_grad_(False)
    return None


def load_compact(vocabulary: Vocabulary, device: str | None) -> Backbone:
    """Load a helper. On a CPU that can, it is kept only in int8, which takes a quarter of the memory and less time."""
    if pick_device(device).type != "cpu" or not linear.cpu_can_pack():
        return load_backbone(vocabulary, device=device)
    load = partial(load_backbone, vocabulary, device=device, dtype="bfloat16")
    backbone = load()
    shrink_to_int8(backbone.module, lambda: load().module, backbone.int8_weights, fuse=backbone.can_cache)
    compact = backbone.around(backbone.module)
    compact.stores_openings = compact.block == 1 and compact.can_cache
    return compact
