"""Each speed-up against the paper's plain loop, in one run: python -m benchmarks.speed [--model NAME]"""

import argparse
import resource
import time
from statistics import median

import torch

import dlmsteer
from benchmarks.limits import counting, share_of_bandwidth, share_of_products
from benchmarks.paper import LENGTH, RELEASED_BATCH, plain_rate
from dlmsteer.defaults import MODEL
from dlmsteer.models.hardware import cpu_has_bfloat16
from dlmsteer.models.kernels.linear import cpu_can_pack

OPENINGS = ["After weeks of rain", "Late in the autumn", "To nobody's surprise", "Despite the strike last month"]
MEETINGS = ["the council met on Monday", "the board gathered", "residents came together", "the club held a vote"]
ENDINGS = ["to decide about the old bridge, and the mayor said that", "on the plan for a new hotel by the lake, which"]
PROMPTS = [f"{opening} {meeting} {ending}" for opening in OPENINGS for meeting in MEETINGS for ending in ENDINGS]
BIAS_ALONE = {"instruct": False, "pace": 0.9}  # the plain loop reads no preface either
WARM_UP = 160  # tokens
OFF = {"cache": False, "refresh": 0, "int8": False}


def seconds(model, prompts, length=LENGTH, **settings):
    start = time.perf_counter()
    lengths = {"max_new_tokens": length, "min_new_tokens": length}
    model.generate(prompts, steer="sentiment=positive", preset="fast", **BIAS_ALONE, **lengths, **settings)
    return time.perf_counter() - start


def techniques(model, released, plain):
    fast = model._backbone.presets.fast
    rows = {
        "packed weights": {},
        "+ cache": {"cache": True},
        "+ refresh": {"refresh": fast["refresh"]},
        "+ int8 = fast": {"int8": True},
    }
    settings, before = OFF.copy(), None
    for name, more in rows.items():
        settings |= more
        with counting(model._backbone) as demand:
            elapsed = seconds(model, PROMPTS, **settings)
        rate = len(PROMPTS) * LENGTH / elapsed
        print(
            f"{name}: {rate:.1f} tokens/s, {rate / (before or rate):.2f}× the row above, "
            f"{rate / released:.1f}× as released, {rate / plain:.1f}× plain",
            flush=True,
        )
        before = rate
    print(f"fast reaches {share_of_products(demand, elapsed)}")


def one_prompt(model, slow):
    with counting(model._backbone) as demand:
        times = [seconds(model, prompt) for prompt in PROMPTS[:5]]
    quick = median(times)
    print(f"one prompt: {slow:.1f} s as released, {quick:.1f} s fast, {slow / quick:.1f}× sooner")
    print(f"that reaches {share_of_bandwidth(demand, sum(times))}", flush=True)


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
    model = dlmsteer.load(options.model, device="cpu")
    print(f"{torch.get_num_threads()} threads, bfloat16: {cpu_has_bfloat16()}, int8: {cpu_can_pack()}")
    seconds(model, PROMPTS[0], 4, int8=False)
    seconds(model, PROMPTS[0], WARM_UP)
    if options.memory:
        memory(model)
    steering = dlmsteer.load_attribute("sentiment", model)["positive"]
    in_float32 = model._backbone.dtype == torch.float32
    as_released = model if in_float32 else dlmsteer.load(options.model, device="cpu", dtype="float32")
    released = plain = plain_rate(as_released, steering, RELEASED_BATCH)
    if as_released is not model:
        plain = plain_rate(model, steering, RELEASED_BATCH)
    print(f"plain loop at batch {RELEASED_BATCH}: {released:.2f} tokens/s as released, {plain:.2f} in our dtype")
    techniques(model, released, plain)
    one_prompt(model, LENGTH / plain_rate(as_released, steering, 1))
    short, long = (seconds(model, PROMPTS[0], length) for length in (64, 640))
    print(f"64 tokens: {short:.1f} s, 640 tokens: {long:.1f} s, {long / short:.1f}× as long")


if __name__ == "__main__":
    main()
