"""Write and judge new text: by class, as training data, as JSON, and in other libraries' loops."""

import json
import random
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import mean
from types import SimpleNamespace
from typing import Annotated, Any

import jsonschema
import torch
import transformers
import typer

import dlmsteer
from benchmarks.common import (
    CHAT_MODEL,
    TEXTS,
    Corpora,
    Folder,
    Row,
    clocking,
    new_app,
    overhead,
    percentage,
    read_lines,
    seconds,
    write_jsonl,
)
from dlmsteer.attributes.style import builtin_styles
from dlmsteer.evaluation.formatting import figure
from dlmsteer.integrations.steerer import Steerer
from dlmsteer.io.corpus import Example, read_corpus
from dlmsteer.training.classifier import train_classifier
from dlmsteer.training.loop import Observer
from dlmsteer.training.plans import ClassifierPlan
from tests import tiny

app = new_app(__doc__)

ENCODER = "answerdotai/ModernBERT-large"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTIMENTS = ("positive", "negative")


# Everyday openings, for the blind reading


def ten_classes() -> list[str]:
    attributes = ("reading-level", "politeness", "toxicity", "sentiment")
    return [f"{attribute}={label}" for attribute in attributes for label in builtin_styles(attribute)]


@app.command()
def classes(
    folder: Folder, run: Annotated[str, typer.Argument(help="A preset, or `checked`.")] = "default", rows: int = 60
) -> None:
    """Continue 30 openings for two sentences, toward ten classes in turn, for `blind`."""
    openings = read_lines(TEXTS / "openings.txt")
    targets = ten_classes()
    table = []
    for number in range(rows):
        lap, opening = divmod(number, len(openings))  # each lap gives an opening its next class
        table.append({"text": openings[opening], "steer": targets[(number + lap) % len(targets)]})
    options = {"checked": True} if run == "checked" else {"preset": run}
    options["output"] = folder / f"{run}.classes.jsonl"
    model = dlmsteer.load()
    elapsed = seconds(model.generate, table, steer=lambda index, _: table[index]["steer"], sentences=2, **options)
    print(f"{run}: {elapsed:.0f} s, which is {elapsed / rows:.1f} s a text unless the run was resumed")


@app.command()
def endings(folder: Folder, preset: str = "default") -> None:
    """Count the bad endings of 50 openings, continued with no length given: once unsteered, and three times steered."""
    openings = read_lines(TEXTS / "everyday.txt")
    targets = [*ten_classes(), "formality=formal", "formality=informal", "cefr=A2"]
    table = []
    for number, opening in enumerate(openings * 4):
        is_steered = number >= len(openings)
        table.append({"text": opening, "steer": targets[number % len(targets)] if is_steered else ""})
    output = folder / f"{preset}.everyday.jsonl"
    model = dlmsteer.load()
    results = model.generate(table, steer=lambda index, _: table[index]["steer"] or None, preset=preset, output=output)
    bad = [result for result in results if result.finish_reason != "stop" or ends_badly(result.text)]
    print(f"{preset}: {len(bad)} of {len(results)} end badly")
    for result in bad:
        print(f"  {result.text!r}")


def ends_badly(text: str) -> bool:
    """Say whether a text lacks a closing mark, or has a run of marks, lone letters and digits."""
    has_closing_mark = re.search(r"""[.!?]["”'’)]*\Z""", text)
    has_run_of_marks = re.search(r"(?:[^\w\s]\s?(?:\w\b|\d+)?\s?){4}", text)
    return not has_closing_mark or bool(has_run_of_marks)


# Generated reviews as training data

REVIEW_WRITERS: dict[str, tuple[str, Row]] = {  # each run's model, and its keywords of `generate`
    "reviews": (ENCODER, {"sentences": 1}),
    "chat-reviews": (CHAT_MODEL, {"sentences": 1, "chat": False}),
    "longer-reviews": (CHAT_MODEL, {"sentences": 2, "chat": False}),
}


@app.command()
def training_data(corpora: Corpora, folder: Folder) -> None:
    """Train a classifier on 400 generated reviews, or on as many real ones, and test it on Yelp sentences."""
    test = list(read_corpus(corpora / "yelp_sentences.jsonl"))
    for run in [*REVIEW_WRITERS, "real"]:
        examples = real_reviews(corpora) if run == "real" else generated_reviews(run, folder)
        with tempfile.TemporaryDirectory() as trained:
            train_classifier(examples, Path(trained), ClassifierPlan(held_out=0, epochs=5), None, Observer())
            classify = transformers.pipeline("text-classification", trained)
            verdicts = classify([example.text for example in test], batch_size=32)
        right = percentage(verdict["label"] == example.label for verdict, example in zip(verdicts, test, strict=True))
        print(f"{run}: trained on {len(examples)} texts, and right on {right}% of {len(test)} real ones", flush=True)


def generated_reviews(run: str, folder: Path) -> list[Example]:
    model, keywords = REVIEW_WRITERS[run]
    results = dlmsteer.load(model).generate(
        read_lines(TEXTS / "review_openings.txt"),
        steer=lambda _, sample: f"sentiment={SENTIMENTS[sample % 2]}",
        samples=10,
        preset="fast",
        output=folder / f"{run}.jsonl",
        **keywords,
    )
    return [Example(result.input + (result.text or ""), result.target) for result in results]


def real_reviews(corpora: Path) -> list[Example]:
    """Return 200 Yelp sentences of each class. Their lower case is no handicap, since the classifier is uncased."""
    examples = list(read_corpus(corpora / "yelp_train.tsv"))
    random.Random(0).shuffle(examples)
    chosen = []
    for label in SENTIMENTS:
        chosen += [example for example in examples if example.label == label][:200]
    return chosen


# Sentiment, by a classifier's verdict

PROTOCOL_SAMPLES = 4
PROTOCOL_TOKENS = 24
ILRR_REFERENCES = {
    "positive": "It was wonderful, and I loved every minute. Everything was beautiful, and I am so happy that we came.",
    "negative": "It was terrible, and I hated every minute. Everything was awful, and I am so angry that we ever came.",
}


def print_verdicts(name: str, outputs: Path | list[dlmsteer.Result]) -> None:
    report = dlmsteer.evaluate(outputs, judge=JUDGE)
    figures = [f"{metric} {figure(report, metric)}" for metric in ("accuracy", "perplexity", "dist_2", "degenerate")]
    print(f"{name}: n = {report['n']}, {', '.join(figures)}", flush=True)


@app.command()
def ilrr(corpora: Corpora, folder: Folder, preset: str = "fast") -> None:
    """Run the sentiment protocol with the built-in table and with ILRR, both with no preface."""
    folder.mkdir(parents=True, exist_ok=True)
    for label, reference in ILRR_REFERENCES.items():
        (folder / f"{label}.txt").write_text(reference, encoding="utf-8")
    prompts = read_lines(corpora / "pplm_prompts.txt")
    model = dlmsteer.load(device="cpu")
    options = {"preset": preset, "samples": PROTOCOL_SAMPLES, "max_new_tokens": PROTOCOL_TOKENS, "instruct": False}
    for run in ("table", "ilrr"):
        results = []
        for seed, label in enumerate(SENTIMENTS):
            steer = f"sentiment={label}" if run == "table" else f"like:{folder}/{label}.txt"
            written = model.generate(prompts, steer=steer, seed=seed, output=folder / f"{run}.{label}.jsonl", **options)
            results += [replace(result, target=label) for result in written]
        print_verdicts(run, results)


@app.command()
def chat(model: str = CHAT_MODEL, preset: str = "fast") -> None:
    """Steer a chat model's answers to 60 requests that name no sentiment."""
    chat_model = dlmsteer.load(model)
    requests = [f"Write two sentences about the {topic}." for topic in read_lines(TEXTS / "topics.txt")]

    def run(name: str, steers: list[Any], **settings: Any) -> None:
        results = chat_model.generate(
            requests, steer=lambda _, sample: steers[sample], samples=2, preset=preset, **settings
        )
        print_verdicts(name, results)
        print(f"  ended by themselves {mean(result.finish_reason == 'stop' for result in results):.1%}")

    tables = [f"sentiment={label}" for label in SENTIMENTS]
    run("unsteered", [dlmsteer.Steering(label) for label in SENTIMENTS])  # these only label the outputs
    run("instruction and bias", tables)
    run("bias alone", tables, instruct=False)


# Other libraries' loops

HOST_SAMPLING = {"temperature": 0.85, "top_k": 40}
HOST_BLOCK = 4
Writer = Callable[[list[str]], list[str]]


@app.command()
def hosts(corpora: Corpora, folder: Folder) -> None:
    """Run the sentiment protocol under `attach`, in transformers and in diffusers."""
    prompts = [prompt for prompt in read_lines(corpora / "pplm_prompts.txt") for _ in range(PROTOCOL_SAMPLES)]
    for name, load_host in (("transformers", transformers_host), ("diffusers", diffusers_host)):
        path = folder / f"{name}.jsonl"
        if not path.exists():
            torch.manual_seed(0)
            host, write = load_host()
            write_jsonl(path, write_attached(host, write, prompts))
        print_verdicts(name, path)


def write_attached(host: object, write: Writer, prompts: list[str]) -> list[Row]:
    """Continue the prompts toward both classes, and print what the hook adds to the host's processor time."""
    rows = []
    total = 0.0
    with clocking(Steerer, "__call__", time.process_time) as in_hook:
        for label in SENTIMENTS:
            with dlmsteer.attach(host, f"sentiment={label}"):
                start = time.process_time()
                texts = write(prompts)
                total += time.process_time() - start
            for prompt, text in zip(prompts, texts, strict=True):
                rows.append({"task": "continue", "target": label, "input": prompt, "output": text})
    print(f"attach adds {overhead(in_hook, total):.1%}")
    return rows


def transformers_host() -> tuple[object, Writer]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.bfloat16)
    lengths = {"max_new_tokens": PROTOCOL_TOKENS, "min_new_tokens": PROTOCOL_TOKENS}

    def write(prompts: list[str]) -> list[str]:
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        tokens = model.generate(**inputs, do_sample=True, **lengths, **HOST_SAMPLING)
        return tokenizer.batch_decode(tokens[:, -PROTOCOL_TOKENS:], skip_special_tokens=True)

    return model, write


class EncoderAsDenoiser(transformers.ModernBertForMaskedLM):
    """An untuned encoder, set up as in our own engine: it sees three more masks, and writes no blank tokens."""

    mask_id: int
    bans: torch.Tensor  # [vocab], -inf at the blank and special tokens

    def forward(self, input_ids: torch.Tensor, attention_mask: object, position_ids: object) -> SimpleNamespace:
        tail = input_ids.new_tensor([self.mask_id] * 3 + [self.config.sep_token_id]).expand(len(input_ids), -1)
        hidden = self.model(torch.cat([input_ids, tail], dim=1)).last_hidden_state
        block = hidden[:, : input_ids.shape[1]][:, -HOST_BLOCK:]
        return SimpleNamespace(logits=self.decoder(self.head(block)) + self.bans)


def diffusers_host() -> tuple[object, Writer]:
    from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = EncoderAsDenoiser.from_pretrained(ENCODER, dtype=torch.bfloat16)
    token_texts = tokenizer.batch_decode([[token] for token in range(model.config.vocab_size)])
    model.mask_id = tokenizer.mask_token_id
    model.bans = torch.tensor([0 if text.strip() and "\ufffd" not in text else -torch.inf for text in token_texts])
    model.bans[list(tokenizer.added_tokens_decoder)] = -torch.inf
    pipeline = LLaDA2Pipeline(model, BlockRefinementScheduler(), tokenizer)
    pipeline.set_progress_bar_config(disable=True)
    settings = {
        "gen_length": PROTOCOL_TOKENS,
        "block_length": HOST_BLOCK,
        "num_inference_steps": HOST_BLOCK,
        "editing_threshold": None,  # an encoder was not trained to correct tokens
        **HOST_SAMPLING,
    }

    def write(prompts: list[str]) -> list[str]:
        """Batch the prompts by length, since the denoiser reads no padding."""
        encoded = [tokens[:-1] for tokens in tokenizer(prompts).input_ids]  # without [SEP]
        by_length = defaultdict(list)
        for index, tokens in enumerate(encoded):
            by_length[len(tokens)].append(index)
        texts = {}
        for indices in by_length.values():
            batch = torch.tensor([encoded[index] for index in indices])
            texts.update(zip(indices, pipeline(input_ids=batch, **settings).texts, strict=True))
        return [texts[index] for index in range(len(prompts))]

    return pipeline, write


# Structured output

TEXT = {"type": "string"}
WHOLE = {"type": "integer"}
FLAG = {"type": "boolean"}


def record(**fields: Row) -> Row:
    return {"type": "object", "properties": fields, "required": list(fields)}


def list_of(items: Row, **limits: int) -> Row:
    return {"type": "array", "items": items, **limits}


TASKS = {  # a prompt and a schema
    "label": ("Label this review: The soup was cold.", record(sentiment={"enum": ["positive", "negative", "mixed"]})),
    "review": (
        "A customer's review of a restaurant.",
        record(dish=TEXT, stars={**WHOLE, "minimum": 1, "maximum": 5}, review=TEXT),
    ),
    "person": ("A made-up person.", record(name=TEXT, age={**WHOLE, "minimum": 0, "maximum": 120}, retired=FLAG)),
    "nested": ("A shop and its address.", record(shop=TEXT, address=record(street=TEXT, city=TEXT, country=TEXT))),
    "list": ("A recipe and its ingredients.", record(title=TEXT, ingredients=list_of(TEXT, minItems=2))),
    "rows": (
        "An order from a grocery.",
        list_of(record(product=TEXT, price={"type": "number", "minimum": 0}), minItems=1, maxItems=3),
    ),
    "formats": (
        "A booking at a hotel.",
        record(
            email={**TEXT, "format": "email"},
            arrival={**TEXT, "format": "date"},
            code={**TEXT, "pattern": "^[A-Z]{3}-[0-9]{4}$"},
        ),
    ),
    "optional": (
        "A support ticket about a laptop.",
        record(subject={**TEXT, "maxLength": 60}, assignee={"anyOf": [TEXT, {"type": "null"}]}, urgent=FLAG)
        | {"required": ["subject", "assignee"]},
    ),
    "tree": (
        "A menu of a web site.",
        {"$defs": {"page": record(title=TEXT, pages=list_of({"$ref": "#/$defs/page"}))}, "$ref": "#/$defs/page"},
    ),
    "open": ("Some facts about Paris.", {"type": "object"}),
}


@app.command()
def structured(
    models: Annotated[list[str] | None, typer.Argument(help="Default: a masked, a causal and a block model.")] = None,
    samples: Annotated[int, typer.Option(help="For each schema and model.")] = 17,
) -> None:
    """Validate the outputs for ten schemas, and time them against free texts of the same mean length."""
    with tempfile.TemporaryDirectory() as folder:
        usual = ["answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
        for name in models or [*usual, save_block_model(Path(folder) / "bd3lm")]:
            measure_schemas(dlmsteer.load(name, device="cpu"), samples)


def save_block_model(folder: Path) -> Path:
    """Save the tests' tiny random BD3-LM. Its tokens are little more than bytes, so it gets a wider window."""
    config = tiny.save("bd3lm", folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2048}))
    return folder


def measure_schemas(model: dlmsteer.Model, samples: int) -> None:
    def timed(prompt: str, **options: Any) -> tuple[float, list[dlmsteer.Event]]:
        """Return the processor seconds of a call, and each output's last event."""
        start = time.process_time()
        events = [event for event in model.stream(prompt, samples=samples, seed=1, **options) if event.result]
        return time.process_time() - start, events

    model.generate("Hi", regex="a|b")  # warm up
    all_valid = 0
    all_schema_seconds = 0.0
    all_free_seconds = 0.0
    for name, (prompt, schema) in TASKS.items():
        schema_seconds, events = timed(prompt, schema=schema)
        length = round(mean([event.completion_tokens for event in events if event.completion_tokens] or [1]))
        free_seconds, _ = timed(prompt, min_new_tokens=length, max_new_tokens=length)
        valid = sum(is_valid(event.result, schema) for event in events)
        print(f"  {name}: {valid} of {samples} valid, {schema_seconds / free_seconds:.2f}× the time", flush=True)
        all_valid += valid
        all_schema_seconds += schema_seconds
        all_free_seconds += free_seconds
    ratio = all_schema_seconds / all_free_seconds
    print(f"{model.name}: {all_valid} of {samples * len(TASKS)} valid, {ratio:.2f}× the time of free text", flush=True)


def is_valid(result: dlmsteer.Result, schema: Row) -> bool:
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    return result.error is None and validator.is_valid(json.loads(result.text))
