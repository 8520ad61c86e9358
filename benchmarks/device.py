"""Check and time the package on this machine's best device: python -m benchmarks.device [MODEL]

With no MODEL it downloads nothing. It holds every family and process to the CPU's text on tiny models, and then times
random models of Dream-7B's shape, or of 630 million weights on a card with under 22 GB free.

The engine's logits are also held to the stock model's. A failed check gives exit status 1. The diffusion times are for
a steered prompt of 32 tokens and 64 new ones, in blocks of 32 with all masks in view.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

import dlmsteer
from benchmarks.clock import seconds
from benchmarks.paper import PROMPT
from benchmarks.parity import check_parity, checkpoints
from benchmarks.plain_loop import plain_loop
from benchmarks.random_dream import SHAPE
from dlmsteer.models.hardware import free_memory, pick_device, unplanned_attention
from dlmsteer.models.kernels.cache import CachePool, Query

PROMPT_TOKENS, LENGTH, BLOCK, BATCH = 32, 64, 32, 8
LONG_ROWS, LONG_TOKENS = 48, 1000
DREAM_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
LEAST_CORRELATION = 0.999  # bfloat16 rounds differently in each kernel
SAMPLERS = {
    "default": {},
    "--cache, which is Fast-dLLM's dual cache": {"cache": True},
    "fast": {"preset": "fast"},
}


def prompt_of(backbone):
    opening = backbone.frame(chat=False)[0]
    tokens = backbone.vocabulary.encode(f"{PROMPT} {PROMPT}")[: PROMPT_TOKENS - len(opening)]
    return backbone.vocabulary.decode(tokens), opening + tokens


@torch.no_grad()
def agreements(backbone):
    """Yield the least correlation with the stock logits: beside another row, and then from the cache."""
    tokens, masks = [*prompt_of(backbone)[1], *[backbone.mask_id] * BLOCK], range(PROMPT_TOKENS, PROMPT_TOKENS + BLOCK)
    inputs = torch.tensor([tokens], device=backbone.device)
    stock = backbone.module(inputs, attention_mask=torch.ones_like(inputs)).logits[0]
    stock = stock[masks.start - backbone.shift : masks.stop - backbone.shift].float().cpu()
    ours, other = backbone.packed, Query(tokens[:9], [5], range(9))
    slot = ours.cache.slot(len(tokens))
    for name, first in (("in a batch", 0), ("from the cache", masks.start - backbone.shift)):
        found = ours.predict([Query(tokens, masks, range(first, len(tokens)), slot), other])[:BLOCK].cpu()
        yield (
            name,
            torch.stack([torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(found, stock, strict=True)]).min(),
        )


def rate(model, steering, rows, length=LENGTH, **settings):
    lengths = {"max_new_tokens": length, "min_new_tokens": length, "block_size": BLOCK, "whole_canvas": True}
    prompts, start = [prompt_of(model._backbone)[0]] * rows, time.perf_counter()
    results = model.generate(prompts, steer=steering, chat=False, instruct=False, temperature=0, **lengths, **settings)
    if errors := [result.error for result in results if result.error]:
        sys.exit(errors[0])
    return rows * length / (time.perf_counter() - start)


def plain_rate(backbone, steering):
    bias = backbone.bans + steering.vector(backbone.width, 8, backbone.paper_strength).to(backbone.device)
    settings = {"mask_id": backbone.mask_id, "length": LENGTH, "steps": BLOCK, "block": BLOCK, "shift": backbone.shift}
    start = time.perf_counter()
    with backbone.device:
        plain_loop(backbone.module, [prompt_of(backbone)[1]], bias, **settings).tolist()
    return LENGTH / (time.perf_counter() - start)


def long_prompts(model):
    """Return the tokens a second for many long prompts, and the most rows that one pass took."""
    backbone, sizes = model._backbone.packed, []
    rng, predict = random.Random(0), backbone.predict
    prompts = ["".join(rng.choices("qxzj", k=LONG_TOKENS)) for _ in range(LONG_ROWS)]  # a token each
    with patch.object(backbone, "predict", lambda queries: sizes.append(len(queries)) or predict(queries)):
        elapsed = seconds(model.generate, prompts, chat=False, min_new_tokens=BLOCK, max_new_tokens=BLOCK)
    return f"{LONG_ROWS * BLOCK / elapsed:.0f} tokens/s, up to {max(sizes)} rows a pass"


def time_causal(model):
    """What CUDA's own settings gain: without cuDNN's attention, and with batches that fit the card."""
    options = {"chat": False, "min_new_tokens": LENGTH, "max_new_tokens": LENGTH}
    model.generate("Warm", chat=False, max_new_tokens=2)
    print(f"causal, one row: {LENGTH / seconds(model.generate, 'One', **options):.1f} tokens/s", flush=True)
    with patch("dlmsteer.models.backbone.unplanned_attention", lambda device: nullcontext()):
        print(f"  with torch's choice of attention: {LENGTH / seconds(model.generate, 'Two', **options):.1f} tokens/s")
    torch.cuda.reset_peak_memory_stats()
    print(f"causal, {LONG_ROWS} prompts of {LONG_TOKENS:,} tokens: {long_prompts(model)}", end=", ")
    print(f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB", flush=True)
    model._backbone.held_tokens, model._backbone.cache = 4096, CachePool()
    print(f"  within a fixed 4,096 tokens: {long_prompts(model)}", flush=True)


def time_attach(backbone):
    """Steer transformers' own `generate`, for a batch of short prompts."""
    module, prompts = backbone.module, torch.arange(20, 20 + 4 * BATCH, device=backbone.device).view(BATCH, -1)
    module.set_attn_implementation("sdpa")

    def fastest():
        options = {"do_sample": True, "min_new_tokens": BLOCK, "max_new_tokens": BLOCK, "use_cache": True}
        return min(seconds(lambda: module.generate(prompts, **options).tolist()) for _ in range(3))

    plain = fastest()
    with dlmsteer.attach(module, "sentiment=positive", tokenizer=backbone.vocabulary.tokenizer):
        print(f"attach adds {fastest() / plain - 1:.1%} to {1000 * plain / BLOCK:.1f} ms a step, for {BATCH} rows")


def time_diffusion(model):
    """Return the checks that failed."""
    failures = []
    backbone, steering = model._backbone, dlmsteer.load_attribute("sentiment", model)["positive"]
    print(f"{backbone.weights / 1e9:.2f} billion weights, {backbone.precision}")
    for name, correlation in agreements(backbone):
        print(f"logits {name}: correlation {correlation:.5f} with the stock model's", flush=True)
        failures += [] if correlation >= LEAST_CORRELATION else [f"logits {name}"]
    with unplanned_attention(backbone.device):
        plain = plain_rate(backbone, steering)
    print(f"plain loop: {plain:.2f} tokens/s", flush=True)
    for name, settings in SAMPLERS.items():
        rate(model, steering, 1, 4, **settings)  # warm up
        one = rate(model, steering, 1, **settings)
        batch = "" if backbone.device.type == "cpu" else f"; {rate(model, steering, BATCH, **settings):.1f} for {BATCH}"
        print(f"{name}: {one:.2f} tokens/s, {one / plain:.1f}× plain{batch}", flush=True)
    return failures


def enlarged(folder, device, dtype):
    """Load a tiny checkpoint's family and tokenizer, with random weights in the largest shape that the device suits."""
    model = dlmsteer.load(folder, device=device, dtype=dtype)
    tiny_one = model._backbone
    shape = DREAM_7B if (free_memory(tiny_one.device) or 0) > 22e9 else SHAPE
    two_way = {} if tiny_one.block else {"is_causal": False, "mask_token_id": tiny_one.mask_id}
    config = transformers.Qwen2Config(vocab_size=152064, bos_token_id=0, eos_token_id=4, **shape, **two_way)
    torch.manual_seed(0)
    with tiny_one.device:
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=tiny_one.module.dtype)
    model._loaded = type(tiny_one)(module, tiny_one.vocabulary)
    return model


def main():
    """Return the checks that failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: random ones, which need no download")
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--compile", action="store_true", help="for a MODEL")
    options = parser.parse_args()
    device = pick_device(options.device)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, f"torch {torch.__version__}")
    if options.model:
        model = dlmsteer.load(options.model, device=str(device), dtype=options.dtype, compile=options.compile)
        return time_diffusion(model)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = checkpoints(Path(folder))
        failures = check_parity(checkpoint, str(device))
        failures += time_diffusion(enlarged(checkpoint("dream"), str(device), options.dtype))
        if device.type == "cuda":
            gc.collect()
            time_causal(model := enlarged(checkpoint("chat"), str(device), options.dtype))
            time_attach(model._backbone)
    return failures


if __name__ == "__main__":
    if failed := main():
        sys.exit(f"The check failed for {', '.join(failed)}.")
