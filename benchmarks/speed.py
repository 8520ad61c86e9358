"""Time the sampler on a CPU. Each command runs ours and its baseline in one process, so compare only within it."""

import math
import tempfile
import threading
import time
from collections.abc import Generator
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import one_hot

import dlmsteer
from benchmarks.common import CHAT_MODEL, PROMPT, clocking, new_app, overhead, seconds
from benchmarks.plain_loop import plain_loop
from dlmsteer.defaults import MODEL
from dlmsteer.engine import timed
from dlmsteer.steering.combined import Controls

app = new_app(__doc__)

STEER = "sentiment=positive"
OPENINGS = ["After weeks of rain", "Late in the autumn", "To nobody's surprise", "Despite the strike last month"]
MEETINGS = ["the council met on Monday", "the board gathered", "residents came together", "the club held a vote"]
ENDINGS = ["to decide about the old bridge, and the mayor said that", "on the plan for a new hotel by the lake, which"]
PROMPTS = [" ".join(parts) for parts in product(OPENINGS, MEETINGS, ENDINGS)]  # 32, of about 20 tokens


def exactly(tokens: int) -> dict[str, int]:
    return {"min_new_tokens": tokens, "max_new_tokens": tokens}


# Against DLM-SWAI's loop

NEW_TOKENS = 32
RELEASED_BATCH = 2  # DLM-SWAI's code runs batches of 2, in float32


def paper_bias(model: dlmsteer.Model) -> Tensor:
    """Return DLM-SWAI's bias toward positive sentiment, [vocab], with -inf at the tokens that are never written."""
    backbone = model._backbone
    steering = dlmsteer.load_attribute("sentiment", model)["positive"]
    return backbone.bans + steering.vector(backbone.width, 8, backbone.paper_strength).to(backbone.device)


def plain_rate(model: dlmsteer.Model, batch: int) -> float:
    """Return the tokens a second of the plain loop."""
    backbone = model._backbone
    prefix, suffix = backbone.frame(chat=False)
    prompts = [prefix + backbone.vocabulary.encode(PROMPT)] * batch
    settings = {"mask_id": backbone.mask_id, "length": NEW_TOKENS, "steps": 128, "suffix": suffix}
    return batch * NEW_TOKENS / seconds(plain_loop, backbone.module, prompts, paper_bias(model), **settings)


@app.command()
def fast(model: str = MODEL) -> None:
    """Add the techniques of `--preset fast` one by one, against DLM-SWAI's loop as it was released."""
    ours = dlmsteer.load(model, device="cpu")
    in_float32 = dlmsteer.load(model, device="cpu", dtype="float32")

    def fast_seconds(prompts: list[str], tokens: int = NEW_TOKENS, **settings: Any) -> float:
        bias_alone = {"steer": STEER, "instruct": False, "pace": 0.9}  # the plain loop reads no preface either
        return seconds(ours.generate, prompts, preset="fast", **bias_alone, **exactly(tokens), **settings)

    fast_seconds([PROMPT], 4, int8=False)  # warm up both kinds of weights
    fast_seconds([PROMPT], 160)
    released = plain_rate(in_float32, RELEASED_BATCH)
    print(f"plain loop as released: {released:.2f} tokens/s, on {torch.get_num_threads()} threads", flush=True)
    techniques = {  # what each row turns off of the preset
        "packed weights": {"cache": False, "refresh": 0, "int8": False},
        "and --cache": {"refresh": 0, "int8": False},
        "and --refresh": {"int8": False},
        "and --int8, which is fast": {},
    }
    for name, settings in techniques.items():
        rate = len(PROMPTS) * NEW_TOKENS / fast_seconds(PROMPTS, **settings)
        print(f"{name}: {rate:.1f} tokens/s, {rate / released:.1f}× the plain loop", flush=True)

    plain_one = NEW_TOKENS / plain_rate(in_float32, 1)
    fast_one = median(fast_seconds([prompt]) for prompt in PROMPTS[:5])
    print(f"one prompt: {plain_one:.1f} s plain, {fast_one:.1f} s fast, {plain_one / fast_one:.1f}× sooner")
    short = fast_seconds([PROMPT], 64)
    long = fast_seconds([PROMPT], 640)
    print(f"64 tokens: {short:.1f} s, 640 tokens: {long:.1f} s, {long / short:.1f}× as long")


@app.command()
def paper(model: str = MODEL, dtype: str | None = None, batch: int = 16) -> None:
    """Time `--preset paper` against the plain loop, which is the same algorithm."""
    ours = dlmsteer.load(model, device="cpu", dtype=dtype)
    ours.generate(PROMPT, steer=STEER, max_new_tokens=2)  # warm up
    released = plain_rate(dlmsteer.load(model, device="cpu", dtype="float32"), RELEASED_BATCH)
    print(f"plain loop as released: {released:.2f} tokens/s, on {torch.get_num_threads()} threads", flush=True)
    plain = plain_rate(ours, batch)
    print(f"plain loop in our dtype at batch {batch}: {plain:.2f} tokens/s", flush=True)
    options = {"steer": STEER, "preset": "paper", "max_new_tokens": NEW_TOKENS, "batch_size": batch}
    with clocking(Controls, "apply_bias") as in_steering:
        elapsed = seconds(ours.generate, [PROMPT] * batch, **options)
    rate = batch * NEW_TOKENS / elapsed
    print(f"paper preset: {rate:.2f} tokens/s, {rate / plain:.2f}× plain, {rate / released:.2f}× as released")
    print(f"steering adds {overhead(in_steering, elapsed):.1%}")


# Against transformers


@app.command()
def causal(model: str = CHAT_MODEL, tokens: int = 64) -> None:
    """Time a steered causal model against transformers' unsteered `generate`."""
    ours = dlmsteer.load(model, device="cpu")
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=ours._backbone.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")

    def write(sampler: str, prompts: list[str]) -> None:
        if sampler == "transformers":
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
            stock.generate(**inputs, do_sample=True, temperature=0.85, top_k=40, **exactly(tokens))
        else:
            ours.generate(prompts, steer=STEER, preset=sampler, **exactly(tokens))

    samplers = ("transformers", "default", "fast")
    for sampler in samplers:
        write(sampler, ["Hi"])  # warm up
    lone_prompts = [[prompt] for prompt in PROMPTS[::7]]
    for batches in (lone_prompts, [PROMPTS]):
        times: dict[str, list[float]] = {sampler: [] for sampler in samplers}
        for batch, sampler in product(batches, samplers):  # they take turns
            times[sampler].append(seconds(write, sampler, batch))
        size = len(batches[0])
        for sampler in samplers:
            rate = size * tokens / median(times[sampler])
            speedup = median(times["transformers"]) / median(times[sampler])
            print(f"{size} at a time, {sampler}: {rate:.1f} tokens/s, {speedup:.2f}×", flush=True)


# Against TTA-Diffusion's step

GUIDED_BATCH = 4
GUIDED_TOKENS = 64
GUIDED_STEPS = 3
SIMPLEX_K = 5.0
GUIDE_STRENGTH = 2000.0
GUIDE_ITERATIONS = 3
TOP_P = 0.99


@app.command()
def guided(base: str = "FacebookAI/roberta-base") -> None:
    """Time a guided simplex step against a plain dense one.

    Denoiser and guide are made from one RoBERTa, and not trained for these jobs, since only their cost matters.
    """
    with tempfile.TemporaryDirectory() as root:
        denoiser = Path(root, "denoiser")
        guide = Path(root, "guide")
        save_denoiser_and_guide(base, denoiser, guide)
        model = dlmsteer.load(denoiser, device="cpu")
        options = {"guide": f"{guide}=LABEL_1", "allocation": "adaptive", "max_new_tokens": GUIDED_TOKENS}
        model.generate(PROMPT, samples=GUIDED_BATCH, steps=1, **options)  # warm up
        plain = plain_step_seconds(denoiser, guide, model._backbone.dtype)
        print(f"plain dense step: {plain:.2f} s", flush=True)
        for preset in ("paper", "default"):
            with clocking(timed, "allocate") as in_allocation:
                elapsed = seconds(
                    model.generate, PROMPT, samples=GUIDED_BATCH, steps=GUIDED_STEPS, preset=preset, **options
                )
            step = elapsed / GUIDED_STEPS
            allocation = overhead(in_allocation, elapsed)
            print(f"{preset} preset: {step:.2f} s, {plain / step:.2f}× as fast; allocation adds {allocation:.2%}")


def save_denoiser_and_guide(base: str, denoiser: Path, guide: Path) -> None:
    module = transformers.AutoModelForMaskedLM.from_pretrained(base)
    card = {"version": 1, "process": "simplex", "timesteps": 50, "token_times": False, "lengths": [0, 1]}
    module.config.dlmsteer = card
    module.save_pretrained(denoiser)
    transformers.AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(guide)
    for folder in (denoiser, guide):
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def plain_step_seconds(denoiser_folder: Path, guide_folder: Path, dtype: torch.dtype) -> float:
    denoiser = transformers.AutoModelForMaskedLM.from_pretrained(denoiser_folder, dtype=dtype)
    guide = transformers.AutoModelForSequenceClassification.from_pretrained(guide_folder, dtype=dtype)
    denoiser.requires_grad_(False)
    guide.requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(denoiser_folder)
    *prompt, end = tokenizer.encode(PROMPT)
    tokens = torch.tensor([[*prompt, *[tokenizer.mask_token_id] * GUIDED_TOKENS, end]] * GUIDED_BATCH)
    editable = (tokens == tokenizer.mask_token_id)[:, :, None]
    logits = torch.zeros(*tokens.shape, denoiser.config.vocab_size)
    times = []
    for step in range(GUIDED_STEPS + 1):
        start = time.perf_counter()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # as ours, so that this earns nothing
            tokens, logits = plain_step(denoiser, guide, tokens, editable, logits, 1 - step / (GUIDED_STEPS + 1))
        times.append(time.perf_counter() - start)
    return mean(times[1:])  # the first step warms up


def plain_step(
    denoiser: Any, guide: Any, tokens: Tensor, editable: Tensor, previous_logits: Tensor, t: float
) -> tuple[Tensor, Tensor]:
    """Take one step as its formulas read, and return the tokens [batch, length] and logits [batch, length, vocab].

    Every position holds a vocabulary-sized vector, and top-p sorts them all. `editable` is [batch, length, 1].
    """
    embeddings = denoiser.get_input_embeddings().weight
    guide_embeddings = guide.get_input_embeddings().weight

    # Noise the tokens on the simplex, and denoise them with self-conditioning. A spare embedding stands for the time's.
    clean = 2 * SIMPLEX_K * one_hot(tokens, len(embeddings)).float() - SIMPLEX_K
    noisy = math.cos(math.pi * t / 2) * clean + math.sin(math.pi * t / 2) * SIMPLEX_K * torch.randn_like(clean)
    mixture = (noisy.softmax(-1) + previous_logits.softmax(-1)) / 2
    soft_tokens = mixture.to(embeddings.dtype) @ embeddings + t * embeddings[-1]
    logits = denoiser(inputs_embeds=torch.where(editable, soft_tokens, embeddings[tokens])).logits.float()

    # Follow the guide's gradient.
    for _ in range(GUIDE_ITERATIONS):
        logits = logits.detach().requires_grad_()
        soft_tokens = torch.where(editable, logits, clean).softmax(-1).to(embeddings.dtype) @ guide_embeddings
        log_probability = guide(inputs_embeds=soft_tokens).logits.float().log_softmax(-1)[:, 1].sum()
        logits = logits + GUIDE_STRENGTH * torch.autograd.grad(log_probability, logits)[0]

    # Sample with top-p.
    probabilities, order = logits.detach().softmax(-1).sort(descending=True)
    probabilities[probabilities.cumsum(-1) - probabilities > TOP_P] = 0
    sampled = order.gather(2, probabilities.flatten(0, 1).multinomial(1).view(*tokens.shape, 1))
    return torch.where(editable, sampled, tokens[:, :, None])[:, :, 0], logits.detach()


# Continuous batching


@app.command()
def latency(model: str = "answerdotai/ModernBERT-base") -> None:
    """Time a request for 8 tokens alone, and behind a long request."""
    ours = dlmsteer.load(model, device="cpu")
    prompt = "After weeks of rain the council said that"
    review = "The soup was terrible and the waiter was rude. We waited an hour for a dirty table. "
    document = "".join(f"On day {day}: {review}" for day in range(99))[:5000]

    def short_request() -> float:
        return seconds(ours.generate, prompt, steer=STEER, max_new_tokens=8)

    def short_request_behind(stream: Generator[dlmsteer.Event, None, None]) -> float:
        reader = threading.Thread(target=list, args=[stream])
        reader.start()
        time.sleep(1)
        elapsed = short_request()
        assert reader.is_alive(), "the long request ended first"
        stream.close()
        reader.join()
        return elapsed

    ours.rewrite(review, steer=STEER, mode="edit")  # warm up
    alone = median(short_request() for _ in range(5))
    print(f"8 tokens alone: {alone:.2f} s")
    long_requests = {
        "300 tokens": lambda: ours.stream(prompt, max_new_tokens=300),
        "a rewrite of 5,000 characters": lambda: ours.stream(document, task="rewrite", steer=STEER, mode="edit"),
    }
    for name, start_long_request in long_requests.items():
        behind = median(short_request_behind(start_long_request()) for _ in range(3))
        print(f"behind {name}: {behind:.2f} s, {behind / alone:.1f}× as long", flush=True)
