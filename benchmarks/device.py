"""Check this machine's best device against the CPU, and time a model on it. A failed check gives exit status 1."""

import gc
import json
import random
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer

import dlmsteer
from benchmarks.common import PROMPT, new_app, seconds
from benchmarks.plain_loop import plain_loop
from benchmarks.speed import STEER, exactly, paper_bias
from dlmsteer.models.families.dream import Dream
from dlmsteer.models.hardware import free_memory, pick_device, unplanned_attention
from dlmsteer.models.kernels.cache import Query
from tests import tiny

app = new_app(__doc__)

LLADA_8B = {
    "vocab_size": 126464,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
}
DREAM_630M = {
    "vocab_size": 152064,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}


@app.command()
def check(device: str | None = None, dtype: str | None = None) -> None:
    """Hold every family and process to the CPU's text, and then time a random model. It downloads nothing.

    That model has LLaDA-8B's shape, or 630 million weights on a device with under 22 GB free.
    """
    device = announce_device(device)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = cache(partial(save_tiny, Path(folder)))
        failures = [case.name for case in cases(checkpoint) if not passes(case, device)]
        failures += check_and_time(enlarged(checkpoint("llada"), device, dtype))
        if device.startswith("cuda"):
            gc.collect()
            time_causal(enlarged(checkpoint("chat"), device, dtype))
    exit_if_any(failures)


@app.command("time")
def time_model(model: str, device: str | None = None, dtype: str | None = None, compile: bool = False) -> None:
    """Hold a diffusion model's logits to the stock model's, and time its samplers against the plain loop.

    It gets a steered prompt of 32 tokens and 64 new ones, in blocks of 32 with all masks in view.
    """
    device = announce_device(device)
    exit_if_any(check_and_time(dlmsteer.load(model, device=device, dtype=dtype, compile=compile)))


@app.command()
def random_dream(
    dream: Annotated[str, typer.Argument(help="Dream-v0-Instruct-7B. Only its config and tokenizer are read.")],
    folder: Path,
    dtype: str = "bfloat16",
) -> None:
    """Save a random model of 630 million weights in Dream's format, for `time` and for other samplers."""
    config = transformers.PreTrainedConfig.get_config_dict(dream)[0] | DREAM_630M
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(Dream.stock_config(config), dtype=dtype).save_pretrained(folder)
    Dream.load_tokenizer(dream).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))


def announce_device(name: str | None) -> str:
    """Print the device that was named, or else the best one, and return its name for torch."""
    device = pick_device(name)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, f"torch {torch.__version__}")
    return str(device)


def exit_if_any(failures: list[str]) -> None:
    if failures:
        sys.exit(f"The check failed for {', '.join(failures)}.")


# The same text as on the CPU, from the tests' tiny random models

FAMILIES = ("modernbert", "roberta", "llada", "dream", "mdlm", "bd3lm", "sdar", "llada2", "nemotron", "chat")
PROCESSES = ("masked", "simplex", "uniform")
TINY_PROMPTS = ["I", "The food was great and the staff were lovely. What a", "The food was great and the"]
TOP_K = 40  # with top-p alone, a card sorts and a CPU samples again, so that one seed gives two texts


class Case(NamedTuple):
    name: str
    write: Callable[[str, str], object]  # takes a device and a dtype
    is_portable: bool = True  # whether its noise is the same on every device


def save_tiny(root: Path, kind: str) -> Path:
    """Save a tiny checkpoint of a family, or a tiny denoiser of a process."""
    if kind == "rewriter":
        (root / kind).mkdir()
        return tiny.save_adapter(tiny.save("modernbert", root / "base"), root / kind, ["paraphrase"])
    if kind not in PROCESSES:
        (root / kind).mkdir()
        return tiny.save(kind, root / kind)
    with tempfile.TemporaryDirectory() as base:
        folder = shutil.copytree(tiny.save("roberta", Path(base)), root / kind)
    config = json.loads((folder / "config.json").read_text())
    config["dlmsteer"] = {"version": 1, "process": kind, "timesteps": 50, "token_times": False, "lengths": [1] * 64}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def cases(checkpoint: Callable[[str], Path]) -> Iterator[Case]:
    def writer(kind: str, **settings: Any) -> Callable[[str, str], object]:
        return partial(write_steered, checkpoint(kind), **settings)

    guide = f"{checkpoint('classifier')}=positive"
    for family in FAMILIES:
        yield Case(family, writer(family, top_k=TOP_K))
    for process in PROCESSES:
        yield Case(f"{process} denoiser", writer(process, steps=6), is_portable=process != "simplex")
    yield Case("top-p alone", writer("dream"), is_portable=False)
    yield Case("llada, fast", writer("llada", preset="fast", int8=False))
    yield Case("dream, fast", writer("dream", preset="fast", int8=False, top_k=TOP_K))
    yield Case("rewriter", partial(write_rewrites, checkpoint("rewriter")))
    yield Case("revision", writer("modernbert", revisions=2))
    yield Case("masked LM as simplex", writer("roberta", simplex=True))
    yield Case("critic", writer("modernbert", critic=str(checkpoint("causal")), int8=False), is_portable=False)
    yield Case("exact guide", writer("llada", guide=guide))
    yield Case("gradient guide", writer("simplex", guide=guide, steps=6), is_portable=False)
    yield Case("activations", writer("dream", by_activations=True, top_k=TOP_K))
    yield Case("attach", partial(write_attached, checkpoint("chat")))
    yield Case("diffusion-gemma", writer("diffusion-gemma"), is_portable=False)


def write_steered(folder: Path, device: str, dtype: str, by_activations: bool = False, **settings: Any) -> list[str]:
    model = dlmsteer.load(folder, device=device, dtype=dtype)
    steer = dlmsteer.fit_activations({"good": tiny.GOOD, "bad": tiny.BAD}, model)["good"] if by_activations else STEER
    return texts_of(model.generate(TINY_PROMPTS, steer=steer, **exactly(12), **settings))


def write_rewrites(folder: Path, device: str, dtype: str) -> list[str]:
    model = dlmsteer.load(folder, device=device, dtype=dtype)
    return texts_of(model.rewrite(tiny.BAD, steer=STEER, mode="paraphrase"))


def write_attached(folder: Path, device: str, dtype: str) -> list[list[int]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    with dlmsteer.attach(model, STEER):
        return model.generate(torch.tensor([[0, 20], [0, 30]], device=device), max_new_tokens=12).tolist()


def texts_of(results: list[dlmsteer.Result]) -> list[str]:
    """Return the texts. A row that failed raises, or it would pass for equal and for quick."""
    for result in results:
        if result.error:
            raise RuntimeError(result.error)
    return [result.text for result in results]


def passes(case: Case, device: str) -> bool:
    """Check that float32 gives the CPU's text, or else the same text twice, and that the default dtype runs."""
    reference_device = "cpu" if case.is_portable else device
    try:
        is_same = case.write(device, "float32") == case.write(reference_device, "float32")
        case.write(device, "auto")
    except Exception:
        traceback.print_exc(limit=-4)
        is_same = False
    success = "as on the CPU" if case.is_portable else "repeatable"
    print(f"{case.name}: {success if is_same else 'FAILED'}", flush=True)
    return is_same


# A model of full size

PROMPT_TOKENS = 32
NEW_TOKENS = 64
BLOCK = 32
BATCH = 16
LEAST_CORRELATION = 0.999  # bfloat16 rounds differently in each kernel
SAMPLERS = {
    "default": {},
    "--cache, which is Fast-dLLM's dual cache": {"cache": True},
    "fast": {"preset": "fast"},
}


def enlarged(folder: Path, device: str, dtype: str | None) -> dlmsteer.Model:
    """Load a tiny checkpoint's family and tokenizer, with random weights in the largest shape that the device suits."""
    model = dlmsteer.load(folder, device=device, dtype=dtype)
    small = model._backbone
    shape = LLADA_8B if (free_memory(small.device) or 0) > 22e9 else DREAM_630M
    bidirectional = {} if small.block else {"is_causal": False, "mask_token_id": small.mask_id}
    config = transformers.LlamaConfig(bos_token_id=0, eos_token_id=4, **shape, **bidirectional)
    torch.manual_seed(0)
    with small.device:
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=small.module.dtype)
    model._loaded = type(small)(module, small.vocabulary)
    model._loaded.packer = small.packer
    return model


def check_and_time(model: dlmsteer.Model) -> list[str]:
    """Check a diffusion model's logits and time its samplers. Return the names of the checks that failed."""
    backbone = model._backbone
    print(f"{backbone.num_parameters / 1e9:.2f} billion weights, {backbone.precision}")
    prefix, _ = backbone.frame(chat=False)
    prompt_ids = backbone.vocabulary.encode(f"{PROMPT} {PROMPT}")[: PROMPT_TOKENS - len(prefix)]
    prompt = backbone.vocabulary.decode(prompt_ids)

    failures = []
    for name, correlation in logit_correlations(backbone, prefix + prompt_ids):
        print(f"logits {name}: correlation {correlation:.5f} with the stock model's", flush=True)
        if not correlation >= LEAST_CORRELATION:  # so NaN fails too
            failures.append(f"logits {name}")

    plain = plain_rate(model, prefix + prompt_ids)
    print(f"plain loop: {plain:.2f} tokens/s", flush=True)
    for name, settings in SAMPLERS.items():
        engine_rate(model, [prompt], 4, **settings)  # warm up, on shapes of its own
        one = engine_rate(model, [prompt], NEW_TOKENS, **settings)
        print(f"{name}: {one:.2f} tokens/s, {one / plain:.1f}× plain", flush=True)
        if backbone.device.type != "cpu":
            print(f"  {engine_rate(model, [prompt] * BATCH, NEW_TOKENS, **settings):.1f} tokens/s for {BATCH} prompts")
    return failures


@torch.no_grad()
def logit_correlations(backbone: Any, prompt_ids: list[int]) -> Iterator[tuple[str, float]]:
    """Yield the least correlation of a block's logits with the stock model's: in a batch, then from the KV cache."""
    tokens = [*prompt_ids, *[backbone.mask_id] * BLOCK]
    masks = range(PROMPT_TOKENS, PROMPT_TOKENS + BLOCK)
    first_logit = masks.start - backbone.shift
    inputs = torch.tensor([tokens], device=backbone.device)
    stock = backbone.module(inputs, attention_mask=torch.ones_like(inputs)).logits[0]
    stock = stock[first_logit : first_logit + BLOCK].float().cpu()  # [block, vocab]

    neighbour = Query(tokens[:9], [5], range(9))
    slot = backbone.packed.cache.slot(len(tokens))
    for name, first_computed in (("in a batch", 0), ("from the cache", first_logit)):
        query = Query(tokens, masks, range(first_computed, len(tokens)), slot)
        ours = backbone.packed.predict([query, neighbour])[:BLOCK].cpu()
        correlations = [torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(ours, stock, strict=True)]
        yield name, torch.stack(correlations).min().item()


def plain_rate(model: dlmsteer.Model, prompt_ids: list[int]) -> float:
    backbone = model._backbone
    bias = paper_bias(model)
    settings = {"mask_id": backbone.mask_id, "length": NEW_TOKENS, "steps": BLOCK, "block": BLOCK}

    def write() -> None:
        # Fetching the tokens waits for the device.
        plain_loop(backbone.module, [prompt_ids], bias, shift=backbone.shift, **settings).tolist()

    with unplanned_attention(backbone.device), backbone.device:
        return NEW_TOKENS / seconds(write)


def engine_rate(model: dlmsteer.Model, prompts: list[str], tokens: int, **settings: Any) -> float:
    as_plain_loop = {"chat": False, "instruct": False, "temperature": 0, "block_size": BLOCK, "whole_canvas": True}

    def write() -> None:
        texts_of(model.generate(prompts, steer=STEER, **exactly(tokens), **as_plain_loop, **settings))

    return len(prompts) * tokens / seconds(write)


def time_causal(model: dlmsteer.Model) -> None:
    """Time a causal model on a card: for one short prompt, and for many long ones, whose batches must fit it."""
    model.generate("Warm", chat=False, max_new_tokens=2)
    elapsed = seconds(model.generate, "One", chat=False, **exactly(NEW_TOKENS))
    print(f"causal, one prompt: {NEW_TOKENS / elapsed:.1f} tokens/s", flush=True)

    rng = random.Random(0)
    prompts = ["".join(rng.choices("qxzj", k=1000)) for _ in range(48)]  # each letter is a token
    torch.cuda.reset_peak_memory_stats()
    rate = len(prompts) * BLOCK / seconds(model.generate, prompts, chat=False, **exactly(BLOCK))
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"causal, {len(prompts)} prompts of 1,000 tokens: {rate:.0f} tokens/s, peak {peak:.1f} GB")
