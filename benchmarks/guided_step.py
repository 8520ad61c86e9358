"""A guided simplex step against a plain dense one, at RoBERTa's vocabulary: python -m benchmarks.guided_step

Denoiser and guide are RoBERTa-base, not trained for these jobs, since only their cost matters.
"""

import math
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn.functional import one_hot

import dlmsteer
from benchmarks.clock import time_with_share
from benchmarks.paper import PROMPT
from dlmsteer.engine import timed

BASE, BATCH, LENGTH, STEPS = "FacebookAI/roberta-base", 4, 64, 3
K, STRENGTH, ITERATIONS, TOP_P = 5.0, 2000.0, 3, 0.99


def plain_step(denoiser, guide, tokens, editable, previous, time):
    """The step as its formulas read: every position holds a vocabulary-sized vector, and top-p sorts them all."""
    table, guide_table = (each.get_input_embeddings().weight for each in (denoiser, guide))
    clean = 2 * K * one_hot(tokens, len(table)).float() - K
    noisy = math.cos(math.pi * time / 2) * clean + math.sin(math.pi * time / 2) * K * torch.randn_like(clean)
    with torch.no_grad():
        soft = ((noisy.softmax(-1) + previous.softmax(-1)) / 2).to(table.dtype) @ table + time * table[-1]
        logits = denoiser(inputs_embeds=torch.where(editable, soft, table[tokens])).logits.float()
    for _ in range(ITERATIONS):
        logits = logits.detach().requires_grad_()
        soft = torch.where(editable, logits, clean).softmax(-1).to(table.dtype) @ guide_table
        chance = guide(inputs_embeds=soft).logits.float().log_softmax(-1)[:, 1].sum()
        logits = logits + STRENGTH * torch.autograd.grad(chance, logits)[0]
    chances, order = logits.detach().softmax(-1).sort(descending=True)
    chances[chances.cumsum(-1) - chances > TOP_P] = 0
    drawn = order.gather(2, chances.flatten(0, 1).multinomial(1).view(*tokens.shape, 1))
    return torch.where(editable, drawn, tokens[:, :, None])[:, :, 0], logits.detach()


def plain_seconds(model, folder):
    backbone, dtype = model._backbone, model._backbone.dtype
    guide = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype).requires_grad_(False)
    prompt = [0, *backbone.vocabulary.encode(PROMPT)]
    tokens = torch.tensor([[*prompt, *[backbone.mask_id] * LENGTH, 2]] * BATCH)
    editable, logits = (tokens == backbone.mask_id)[:, :, None], torch.zeros(*tokens.shape, backbone.width)
    times = []
    for step in range(STEPS + 1):
        start = time.perf_counter()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # as ours, so that this earns nothing
            tokens, logits = plain_step(backbone.module, guide, tokens, editable, logits, 1 - step / (STEPS + 1))
        times.append(time.perf_counter() - start)
    return sum(times[1:]) / STEPS


def our_seconds(model, folder, preset, steps=STEPS):
    """Return the time of a step, and the share of it that allocation took."""
    options = {"allocation": "adaptive", "steps": steps, "max_new_tokens": LENGTH, "preset": preset}
    work = partial(model.generate, PROMPT, guide=f"{folder}=LABEL_1", samples=BATCH, **options)
    elapsed, share = time_with_share(work, timed, "allocate")
    return elapsed / steps, share


def main():
    with tempfile.TemporaryDirectory() as root:
        denoiser, guide = Path(root, "denoiser"), Path(root, "guide")
        module = transformers.AutoModelForMaskedLM.from_pretrained(BASE)
        card = {"version": 1, "process": "simplex", "timesteps": 50, "token_times": False, "lengths": [0, 1]}
        module.config.dlmsteer = card
        module.save_pretrained(denoiser)
        transformers.AutoModelForSequenceClassification.from_pretrained(BASE).save_pretrained(guide)
        for folder in (denoiser, guide):
            transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)
        model = dlmsteer.load(denoiser, device="cpu")
        our_seconds(model, guide, "default", 1)  # warm up
        plain = plain_seconds(model, guide)
        print(f"plain dense step: {plain:.2f} s", flush=True)
        for preset in ("paper", "default"):
            ours, share = our_seconds(model, guide, preset)
            print(f"{preset} preset: {ours:.2f} s, {plain / ours:.2f}× as fast; allocation adds {share:.2%}")


if __name__ == "__main__":
    main()
