"""Measure the memory and start-up of LLaDA and Dream at their real size, on random weights. Peak memory needs Linux."""

# A child's peak memory starts from its parent's, so this module must not import torch as it loads.

import json
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

import dlmsteer
from benchmarks.commands import cost_of_python
from benchmarks.common import PROMPT, new_app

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
        cost = cost_of_python("-m", "benchmarks", "memory", "write", str(folder))
        print(f"run {run}: {cost}", flush=True)


@app.command(hidden=True)
def write(folder: Path) -> None:
    stream = dlmsteer.load(folder, device="cpu").stream(PROMPT, min_new_tokens=4, max_new_tokens=4)
    ready = time.process_time()
    *_, last = stream
    if last.result.error:
        sys.exit(last.result.error)
    print(f"ready after {ready:.1f} processor seconds, and done after {time.process_time():.1f}", flush=True)
