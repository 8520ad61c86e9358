"""Measure the memory and speed of LLaDA and Dream at their real size, on random weights. Peak memory needs Linux."""

# A child's peak memory starts from its parent's, so this module must not import torch as it loads.

import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import dlmsteer
from benchmarks.commands import Request, cost_of_dlmsteer, cost_of_python, send, serving
from benchmarks.common import PROMPT, new_app, seconds

app = new_app(__doc__)

INDEX = "model.safetensors.index.json"
BLOCK = 2**20 + 1  # random weights. An odd number, so that the rows which repeat them differ


@app.command()
def make(
    published: Annotated[Path, typer.Argument(help="A folder with a model's config.json and its index of weights.")],
    folder: Path,
    tokenizer: Annotated[Path | None, typer.Option(help="A folder with a tokenizer, if `published` has none.")] = None,
) -> None:
    """Save random weights under the published names, in the published shapes and files."""
    import torch
    import transformers

    from dlmsteer.models.families import require_family

    config = json.loads((published / "config.json").read_text())
    family = require_family(str(published), config)
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(family.stock_config(config)).state_dict()
    files = defaultdict(dict)
    for name, file in json.loads((published / INDEX).read_text())["weight_map"].items():
        stock_name = name
        for pattern, replacement in (family.key_mapping or {}).items():
            stock_name = re.sub(pattern, replacement, stock_name)
        files[file][name] = stock[stock_name].shape

    torch.manual_seed(0)
    block = (0.02 * torch.randn(BLOCK)).bfloat16().view(torch.uint8).numpy()
    family.load_tokenizer(str(tokenizer or published)).save_pretrained(folder)
    for file, shapes in files.items():
        header = {}
        end = 0
        for name, shape in shapes.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * shape.numel()]}
            end += 2 * shape.numel()
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        with (folder / file).open("wb") as output:  # by hand, since the library needs all of a file in memory
            output.write(len(encoded).to_bytes(8, "little") + encoded)
            for start in range(0, end, len(block)):
                output.write(block[: end - start])
            output.flush()
            os.fsync(output.fileno())
            os.posix_fadvise(output.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # so that the first run reads the disk
    for name in ("config.json", INDEX):
        shutil.copyfile(published / name, folder / name)


@app.command()
def peak(folder: Path, runs: int = 2) -> None:
    """Write four tokens with no flag, in a new process each time. With an empty disk cache, the first one converts."""
    for run in range(1, runs + 1):
        cost = cost_of_python("-m", "benchmarks", "real-size", "write", str(folder))
        print(f"run {run}: {cost}", flush=True)


@app.command(hidden=True)
def write(folder: Path) -> None:
    stream = dlmsteer.load(folder, device="cpu").stream(PROMPT, min_new_tokens=4, max_new_tokens=4)
    ready = time.process_time()
    *_, last = stream
    if last.result.error:
        sys.exit(last.result.error)
    print(f"ready after {ready:.1f} processor seconds, and done after {time.process_time():.1f}", flush=True)


# Speed. A writer takes prompts, and how many tokens to write after each

Writer = Callable[[list[str], int], object]
STEER = "sentiment=positive"
PROMPT_TOKENS = 45
WORK = ["1x32", "16x32", "1x320", "16x320"]


@app.command("time")
def time_interfaces(
    folder: Path,
    interfaces: Annotated[list[str] | None, typer.Argument(help="Default: command, server, python.")] = None,
    work: Annotated[list[str], typer.Option(metavar="PROMPTSxTOKENS", help="Repeatable.")] = WORK,
    preset: str = "fast",
) -> None:
    """Time steered prompts of 45 tokens. Only the command's time includes its start. Run `peak` first, for its cache.

    Random weights are never sure of a token, so each step writes one.
    """
    vocabulary = dlmsteer.load(folder, lazy=True)._vocabulary
    for interface in interfaces or INTERFACES:
        with INTERFACES[interface](folder, preset) as write_all:
            for count, tokens in (map(int, size.split("x")) for size in work):
                texts = [f"{number}. {PROMPT} {PROMPT} {PROMPT}" for number in range(count)]
                prompts = [vocabulary.decode(vocabulary.encode(text)[:PROMPT_TOKENS]) for text in texts]
                took = seconds(write_all, prompts, tokens)
                print(
                    f"{interface}, {count} × {tokens}: {took:.1f} s, {count * tokens / took:.2f} tokens/s", flush=True
                )


@contextmanager
def in_python(folder: Path, preset: str) -> Iterator[Writer]:
    model = dlmsteer.load(folder)

    def write_all(prompts: list[str], tokens: int) -> None:
        length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        for result in model.generate(prompts, steer=STEER, preset=preset, chat=False, instruct=False, **length):
            if result.error:
                sys.exit(result.error)

    write_all(["Warm"], 1)
    yield write_all


@contextmanager
def by_command(folder: Path, preset: str) -> Iterator[Writer]:
    def write_all(prompts: list[str], tokens: int) -> None:
        with tempfile.TemporaryDirectory() as root:
            Path(root, "in.txt").write_text("\n".join(prompts), encoding="utf-8")
            files = [f"--model={folder}", f"--input={root}/in.txt", f"--output={root}/out.jsonl"]
            length = [f"--min-new-tokens={tokens}", f"--max-new-tokens={tokens}"]
            settings = [f"--steer={STEER}", f"--preset={preset}", "--no-chat", "--no-instruct"]
            cost_of_dlmsteer("generate", *files, *length, *settings)

    yield write_all


@contextmanager
def by_server(folder: Path, preset: str) -> Iterator[Writer]:
    """Send each prompt as a request of its own, all at once."""
    with serving([f"--model={folder}", f"--preset={preset}", "--no-instruct"]) as server:

        def write_all(prompts: list[str], tokens: int) -> None:
            settings = {"min_tokens": tokens, "max_tokens": tokens, "steer": [STEER]}
            requests = [Request("completions", {"prompt": prompt, **settings}) for prompt in prompts]
            with ThreadPoolExecutor(len(requests)) as pool:
                for status, answer in pool.map(partial(send, server), requests):
                    if status != 200:
                        sys.exit(answer.decode())

        write_all(["Warm"], 1)
        yield write_all


INTERFACES = {"command": by_command, "server": by_server, "python": in_python}  # this process keeps its model, so last
