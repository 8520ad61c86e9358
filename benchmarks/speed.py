"""Each speed-up against the paper's plain loop, in one run: python -m benchmarks.speed [--model NAME]

`--model random-llada` builds a small random model in LLaDA's format, which is good for speed only.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers

import dlmsteer
from benchmarks.paper import LENGTH, RELEASED_BATCH, plain_rate
from dlmsteer.backbones.hardware import cpu_has_bfloat16
from dlmsteer.backbones.quantising import _Int8Linear, cpu_has_int8
from dlmsteer.config.presets import FAST
from dlmsteer.defaults import MODEL
from tests import tiny

OPENINGS = ["After weeks of rain", "Late in the autumn", "To nobody's surprise", "Despite the strike last month"]
MEETINGS = ["the council met on Monday", "the board gathered", "residents came together", "the club held a vote"]
ENDINGS = ["to decide about the old bridge, and the mayor said that", "on the plan for a new hotel by the lake, which"]
PROMPTS = [f"{opening} {meeting} {ending}" for opening in OPENINGS for meeting in MEETINGS for ending in ENDINGS]
BIAS_ALONE = {"instruct": False, "pace": 0.9}  # the plain loop reads no preface either
OFF = {"cache": False, "refresh": 0, "threshold": 0, "int8": False}


def random_llada(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 4}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.sep_token_id, "max_position_embeddings": 4096}
    tiny.save_llada(shape | ids, Path(folder), tokenizer.mask_token_id)
    return folder


def seconds(model, prompts, length=LENGTH, **settings):
    start = time.perf_counter()
    lengths = {"max_new_tokens": length, "min_new_tokens": length}
    model.generate(prompts, steer="sentiment=positive", preset="fast", **BIAS_ALONE, **lengths, **settings)
    return time.perf_counter() - start


def peak_operations():
    """Return the best rate of a large matrix product, in int8 where `fast` uses that."""
    linear = torch.nn.Linear(2048, 2048, bias=False).requires_grad_(False)
    product, matrix = linear, linear.weight
    if cpu_has_int8():
        product, matrix = _Int8Linear(linear).multiply, matrix.clone()
    times = []
    for _ in range(10):
        start = time.perf_counter()
        product(matrix)
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def counting_operations(backbone, total):
    """Add each pass's products with weights to total[0]."""
    weights = sum(part.numel() for part in backbone.layers.parameters())

    def count(_module, arguments):
        total[0] += 2 * weights * arguments[0].shape[0] * arguments[0].shape[1]

    return backbone.int8.layers[0].register_forward_pre_hook(count)


def techniques(model, released, plain):
    fast = FAST[model._backbone.family]
    rows = {
        "no speed-up": {},
        "+ cache": {"cache": True},
        "+ refresh": {"refresh": fast["refresh"]},
        "+ threshold": {"threshold": fast["threshold"]},
        "+ int8 = fast": {"int8": True},
    }
    settings, before = OFF.copy(), None
    for name, more in rows.items():
        settings |= more
        with counting_operations(model._backbone, total := [0]):
            elapsed = seconds(model, PROMPTS, **settings)
        rate = len(PROMPTS) * LENGTH / elapsed
        print(
            f"{name}: {rate:.1f} tokens/s, {rate / (before or rate):.2f}× the row above, "
            f"{rate / released:.1f}× as released, {rate / plain:.1f}× plain",
            flush=True,
        )
        before = rate
    peak = peak_operations()
    print(f"fast reaches {total[0] / elapsed / peak:.0%} of the matrix-product peak, {peak / 1e9:.0f} GOP/s")


def memory(model):
    """Peak memory only rises, so this runs before anything larger has been loaded."""
    for copies in (8, 80):
        seconds(model, PROMPTS * copies, 1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{copies * len(PROMPTS):,} prompts: peak memory {peak:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--memory", action="store_true", help="also compare peak memory at two sizes of input (Linux)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        name = random_llada(folder) if options.model == "random-llada" else options.model
        model = dlmsteer.load(name, device="cpu")
        print(f"{torch.get_num_threads()} threads, bfloat16: {cpu_has_bfloat16()}, int8: {cpu_has_int8()}")
        for int8 in (False, True):  # warm up
            seconds(model, PROMPTS[0], 4, int8=int8)
        if options.memory:
            memory(model)
        steering = dlmsteer.load_attribute("sentiment", model)["positive"]
        in_float32 = model._backbone.module.dtype == torch.float32
        as_released = model if in_float32 else dlmsteer.load(name, device="cpu", dtype="float32")
        released = plain = plain_rate(as_released, steering, RELEASED_BATCH)
        if as_released is not model:
            plain = plain_rate(model, steering, RELEASED_BATCH)
        print(f"plain loop at batch {RELEASED_BATCH}: {released:.2f} tokens/s as released, {plain:.2f} in our dtype")
        techniques(model, released, plain)
        slow, quick = LENGTH / plain_rate(as_released, steering, 1), seconds(model, PROMPTS[0])
        print(f"one prompt: {slow:.1f} s as released, {quick:.1f} s fast, {slow / quick:.1f}× sooner", flush=True)
        short, long = (seconds(model, PROMPTS[0], length) for length in (64, 640))
        print(f"64 tokens: {short:.1f} s, 640 tokens: {long:.1f} s, {long / short:.1f}× as long")


if __name__ == "__main__":
    main()
