"""A steered causal model against transformers' unsteered `generate`, in one run: python -m benchmarks.causal"""

import argparse
from statistics import median

import transformers

import dlmsteer
from benchmarks.clock import seconds
from benchmarks.limits import counting, share_of_bandwidth, share_of_products
from benchmarks.speed import PROMPTS

LENGTH = 64
LENGTHS = {"max_new_tokens": LENGTH, "min_new_tokens": LENGTH}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    model = dlmsteer.load(options.model, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=model._backbone.dtype)

    def theirs(prompts):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        stock.generate(**inputs, do_sample=True, temperature=0.85, top_k=40, **LENGTHS)

    def ours(prompts, preset):
        model.generate(prompts, steer="sentiment=positive", preset=preset, **LENGTHS)

    theirs(["Hi"]), ours(["Hi"], "default"), ours(["Hi"], "fast")  # warm up
    for trials, share in (([[each] for each in PROMPTS[::7]], share_of_bandwidth), ([PROMPTS], share_of_products)):
        with counting(model._backbone) as demand:
            times = [
                [seconds(theirs, each), *(seconds(ours, each, name) for name in ("default", "fast"))] for each in trials
            ]
        peer, default, fast = (len(trials[0]) * LENGTH / median(each) for each in zip(*times, strict=True))
        print(
            f"{len(trials[0])} at a time: transformers {peer:.1f} tokens/s,",
            f"default {default:.1f} ({default / peer:.2f}×),",
            f"fast {fast:.1f} ({fast / peer:.2f}×), which is {share(demand, sum(each[2] for each in times))}",
            flush=True,
        )


if __name__ == "__main__":
    main()
