"""The paper's algorithm, tuned against plain, in one run: python -m benchmarks.paper [--dtype bfloat16]"""

import argparse
import time
from functools import partial

import torch

import dlmsteer
from benchmarks.clock import time_with_share
from benchmarks.plain_loop import plain_loop
from dlmsteer.defaults import MODEL
from dlmsteer.models.hardware import cpu_has_bfloat16
from dlmsteer.steering.combined import Controls

PROMPT = "After weeks of rain the council met on Monday to decide about the old bridge, and the mayor said that"
LENGTH, BATCH, RELEASED_BATCH = 32, 16, 2


def plain_rate(model, steering, batch):
    backbone = model._backbone
    before, after = backbone.frame(chat=False)
    bias = backbone.bans + steering.vector(backbone.width, 8, backbone.paper_strength)
    prompts = [before + backbone.vocabulary.encode(PROMPT)] * batch
    start = time.perf_counter()
    plain_loop(backbone.module, prompts, bias, mask_id=backbone.mask_id, length=LENGTH, steps=128, suffix=after)
    return batch * LENGTH / (time.perf_counter() - start)


def tuned_rate(model, steering):
    """Return tokens a second, and the share of the time that steering took."""
    options = {"steer": steering, "preset": "paper", "max_new_tokens": LENGTH, "batch_size": BATCH}
    elapsed, share = time_with_share(partial(model.generate, [PROMPT] * BATCH, **options), Controls, "apply_bias")
    return BATCH * LENGTH / elapsed, share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", help="default: the fastest on this CPU")
    options = parser.parse_args()
    model = dlmsteer.load(options.model, device="cpu", dtype=options.dtype)
    steering = dlmsteer.load_attribute("sentiment", model)["positive"]
    model.generate(PROMPT, steer=steering, max_new_tokens=2)  # warm up
    dtype = model._backbone.dtype
    print(f"{torch.get_num_threads()} threads, native bfloat16: {cpu_has_bfloat16()}, {dtype}")

    released = plain_rate(dlmsteer.load(options.model, device="cpu", dtype="float32"), steering, RELEASED_BATCH)
    print(f"plain loop as released (float32, batch {RELEASED_BATCH}): {released:.2f} tokens/s", flush=True)
    plain = plain_rate(model, steering, BATCH)
    print(f"plain loop at batch {BATCH}: {plain:.2f} tokens/s", flush=True)
    rate, cost = tuned_rate(model, steering)
    print(
        f"paper preset at batch {BATCH}: {rate:.2f} tokens/s, {rate / plain:.2f}× plain, "
        f"{rate / released:.2f}× as released; steering costs {cost:.1%}"
    )


if __name__ == "__main__":
    main()
