"""The sentiment protocol inside other libraries' loops: python -m benchmarks.hosts CORPORA FOLDER RUN ...

Each run continues the 15 prompts toward both classes for 24 tokens, with no preface, and is kept in FOLDER/RUN.jsonl.
The time that `attach` adds is the processor time inside its hook, as a share of the rest of the host's.
"""

import argparse
import json
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers

import dlmsteer
from benchmarks.chat import JUDGE
from dlmsteer.defaults import MODEL as ENCODER
from dlmsteer.evaluation.formatting import figure
from dlmsteer.integrations.steerer import Steerer

CAUSAL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LABELS, LENGTH, BLOCK, LOOKAHEAD = ("positive", "negative"), 24, 4, 3
SAMPLING = {"temperature": 0.85, "top_k": 40}


class Denoiser(transformers.ModernBertForMaskedLM):
    """An untuned encoder, set up as in our own engine: it sees a few more masks, and writes no blank tokens."""

    def forward(self, input_ids, attention_mask, position_ids):
        tail = input_ids.new_tensor([self.mask_id] * LOOKAHEAD + [self.config.sep_token_id]).expand(len(input_ids), -1)
        hidden = self.model(torch.cat([input_ids, tail], dim=1)).last_hidden_state[:, : input_ids.shape[1]]
        return SimpleNamespace(logits=self.decoder(self.head(hidden[:, -BLOCK:])) + self.bans)


def in_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(CAUSAL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(CAUSAL, dtype=torch.bfloat16)

    def write(prompts):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        tokens = model.generate(**inputs, do_sample=True, max_new_tokens=LENGTH, min_new_tokens=LENGTH, **SAMPLING)
        return tokenizer.batch_decode(tokens[:, -LENGTH:], skip_special_tokens=True)

    return model, write


def in_diffusers():
    from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = Denoiser.from_pretrained(ENCODER, dtype=torch.bfloat16)
    texts = tokenizer.batch_decode([[token] for token in range(model.config.vocab_size)])
    model.bans = torch.tensor([0 if text.strip() and "\ufffd" not in text else -torch.inf for text in texts])
    model.bans[list(tokenizer.added_tokens_decoder)], model.mask_id = -torch.inf, tokenizer.mask_token_id
    pipeline = LLaDA2Pipeline(model, BlockRefinementScheduler(), tokenizer)
    pipeline.set_progress_bar_config(disable=True)
    # An encoder was not trained to correct tokens, so editing is off.
    settings = {"gen_length": LENGTH, "block_length": BLOCK, "num_inference_steps": BLOCK, "editing_threshold": None}

    def write(prompts):
        alike, texts = defaultdict(list), {}
        for number, tokens in enumerate(tokenizer(prompts).input_ids):
            alike[len(tokens)].append((number, tokens[:-1]))  # without [SEP]
        for rows in alike.values():
            numbers, tokens = zip(*rows, strict=True)
            texts |= zip(numbers, pipeline(input_ids=torch.tensor(tokens), **settings, **SAMPLING).texts, strict=True)
        return [texts[number] for number in range(len(prompts))]

    return pipeline, write


def attached(make, prompts):
    (host, write), spent, steer = make(), [], Steerer.__call__

    def clocked(*arguments):
        start = time.process_time()
        steered = steer(*arguments)
        spent.append(time.process_time() - start)
        return steered

    total = 0
    for label in LABELS:
        with dlmsteer.attach(host, f"sentiment={label}"), patch.object(Steerer, "__call__", clocked):
            start = time.process_time()
            texts = write(prompts)
            total += time.process_time() - start
        yield texts
    print(f"attach adds {sum(spent) / (total - sum(spent)):.1%} to {total - sum(spent):.0f} s")


def in_our_engine(name, prompts):
    """The same steering as `attach` applies."""
    model = dlmsteer.load(name, device="cpu")
    settings = {"pace": 0.9, "floor": 0.002, "instruct": False, "max_new_tokens": LENGTH, "min_new_tokens": LENGTH}
    for label in LABELS:
        results = model.generate(prompts, steer=f"sentiment={label}", chat=False, **settings, **SAMPLING)
        yield [result.text for result in results]


RUNS = {
    "transformers": partial(attached, in_transformers),
    "diffusers": partial(attached, in_diffusers),
    "engine-causal": partial(in_our_engine, CAUSAL),
    "engine-encoder": partial(in_our_engine, ENCODER),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--read", action="store_true", help="print the texts, and do not judge them")
    options = parser.parse_args()
    prompts = (options.corpora / "pplm_prompts.txt").read_text(encoding="utf-8").splitlines()[: options.prompts]
    prompts = [prompt for prompt in prompts for _ in range(options.samples)]
    options.folder.mkdir(parents=True, exist_ok=True)
    for run in options.runs:
        if not (path := options.folder / f"{run}.jsonl").exists():
            torch.manual_seed(options.seed)
            rows = [
                {"task": "continue", "target": label, "input": prompt, "output": text}
                for label, texts in zip(LABELS, list(RUNS[run](prompts)), strict=True)
                for prompt, text in zip(prompts, texts, strict=True)
            ]
            path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
        if options.read:
            print(path.read_text(encoding="utf-8"), flush=True)
            continue
        report = dlmsteer.evaluate(path, judge=JUDGE)
        figures = (f"{key} {figure(report, key)}" for key in ("accuracy", "perplexity", "dist_2", "degenerate"))
        print(f"{run}: n = {report['n']}, {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
