"""The manual's examples, run with tiny models in the place of those that they name."""

import io
import json
import re
import shlex
import sys
from pathlib import Path

import polars
import pytest

import dlmsteer
from dlmsteer.server.service import Catalogue, Service
from tests import servers, tiny, toy
from tests.evaluation.recipes.test_recipes import CLASSES, corpus
from tests.tasks.rewrite.scripted import Scripted
from tests.tiny import save_adapter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOT_RUN = r"# needs a (GPU|service)"
TAKES_NO_MODEL = r"--model|--denoiser|train simplex|dlmsteer (cache|evaluate|validate|rating)"


SAVED_AS = r"`(\w+\.(?:toml|py))`(?:(?!\n\n).)*\n\n```(?:toml|python)\n(.*?)```"  # a block that its paragraph names
SOURCE_PATH = r"`((?:[a-z_]+/)+\w+\.(?:py|txt))`"


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def table(header, rows):
    return header + "\n" + "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)


@pytest.fixture
def reader():
    with servers.serving(Scripted()) as address:
        yield address


@pytest.fixture
def examples(write, checkpoint, monkeypatch, reader):
    """Lay out the files that the examples use, and return a function that shrinks an example."""
    labelled = [
        (f"{text} {n}", label)
        for texts, label in [(tiny.GOOD, "formal"), (tiny.BAD, "casual")]
        for text in texts
        for n in (1, 2)
    ]
    for name in ("tickets.csv", "labelled.csv"):
        write(name, table("text,label", labelled))
    for target in ("positive", "negative", "elementary", "intermediate", "advanced"):
        rows = [{"input": f"Day {day}", "output": f" was {target}", "target": target} for day in range(20)]
        write(f"{target}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    write("articles.csv", table("text,label,article", [(*row, number) for number, row in enumerate(labelled)]))
    write(
        "reviews.csv",
        table("text,label", [(e.text, {"good": "positive"}.get(e.label, "negative")) for e in toy.EXAMPLES[::12]]),
    )
    for name in ("prompts.csv", "requests.csv"):
        write(name, "text\nThe food\n")
    polars.read_csv("reviews.csv").head(2).write_parquet("reviews.parquet")
    write("replies.csv", "ticket,text\n0071,The food was awful.\n")
    write("openings.csv", "text,label\nThe food,positive\n")
    write("post.md", "The food was great.\n")
    write("comments.txt", "The food was awful.\n")
    write("scores/scores_POLITE.json", '{"20": 1.5}')
    write("scores/scores_RUDE.json", '{"21": 2}')
    for name, classes in CLASSES.items():
        write(f"CORPORA/{name}", corpus(classes))
    write("products.csv", "name\nThe soup\n")
    write("prompts.txt", "The food\n")
    write("pairs.csv", "before,after\nHi,Dear sir\n")
    write("house.csv", table("before,after", [(f"Day {day}", f"We like day {day}") for day in range(24)]))
    adapter = write("adapter/rewriter.json", "").parent
    save_adapter(checkpoint(), adapter, ["paraphrase", "polite"])
    monkeypatch.setattr("dlmsteer.defaults.REWRITER_FOLDER", adapter)
    monkeypatch.setattr("dlmsteer.defaults.MODEL", str(checkpoint()))
    write("words.json", '{"formal": "Dear sir,"}')
    dlmsteer.fit("tickets.csv", checkpoint()).save("tone.safetensors")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"What an awful place.")))
    names = {
        "dlmsteer serve": "dlmsteer serve --port 0",
        "dlmsteer evaluate": f"dlmsteer evaluate --perplexity {checkpoint('causal')}",
        r"dlmsteer\.load\(\)": f'dlmsteer.load("{checkpoint()}")',
        "answerdotai/ModernBERT-large": checkpoint(),
        "FacebookAI/roberta-base": checkpoint("roberta"),
        "GSAI-ML/LLaDA-8B-Instruct": checkpoint("llada"),
        "--preset paper": "--preset paper --steps 2 --max-new-tokens 4",
        r"sources = \d+": "sources = 2",
        "metrics = .*": f'metrics = {{ perplexity = "{checkpoint("causal")}" }}',
        r"judge = (?!{ name = .distilbert).*": f'judge = {{ base = "{checkpoint("roberta")}", epochs = 1 }}',
        "HuggingFaceTB/SmolLM2-360M-Instruct": checkpoint("chat"),
        r"distilbert/[\w-]+": checkpoint("classifier"),
        "openai-community/gpt2": checkpoint("causal"),
        r"--max-minutes \d+": "--epochs 1",
        "--checked": f"--checked --reader any@{reader}",
        "dlmsteer check": f"dlmsteer check --reader any@{reader}",
        r"(model\.check\(.*)\)": rf'\1, reader="any@{reader}")',
        "14-21": "0-1",
        r"(rewrite .*--workers \d+)": r"\1 --drafter none --reader none --verifier none",  # workers have real defaults
        r" < \S+ > \S+": "",
    }

    def shrink(code):
        for pattern, small in names.items():
            code = re.sub(pattern, str(small), code)
        return code

    write("recipes/cpu/tables.toml", shrink((ROOT / "recipes/cpu/tables.toml").read_text()))
    return shrink


@pytest.mark.parametrize("page", PAGES, ids=name_of)
@pytest.mark.slow
def test_commands_run(page, examples, cli, write, checkpoint, monkeypatch):
    monkeypatch.setattr("uvicorn.Server.run", lambda server, sockets: None)  # a server starts up, and then ends
    monkeypatch.setattr("sys.path", [*sys.path])  # --import adds to it
    for name, code in re.findall(SAVED_AS, page.read_text(), re.DOTALL):
        write(name, examples(code))
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("dlmsteer") and not re.search(NOT_RUN, line):
            if "rating score" in line:
                write("sheets/filled.csv", "item,rating\n1,elementary\n")
            arguments = shlex.split(examples(line), comments=True)[1:]
            ran = cli(*arguments, *[] if re.search(TAKES_NO_MODEL, line) else ["--model", checkpoint()])
            assert ran.status in ((0, 1) if "dlmsteer check" in line else (0,)), (line, ran.err)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
@pytest.mark.slow
def test_python_runs(page, examples, model):
    catalogue = Catalogue.load(["tone=tone.safetensors", "sentiment"], model)
    with servers.running(Service(model, catalogue), playground=False) as address:
        for code in blocks(page, "python"):
            exec(examples(code).replace("http://127.0.0.1:8000", address), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_flag_exists_and_every_link_leads_somewhere(page, cli):
    text = page.read_text()
    for command, options in re.findall(r"^dlmsteer ((?:train |rating )?[\w-]+)(.*)", text, re.MULTILINE):
        assert {*re.findall(r" (--[\w-]+)", options)} <= {
            *re.findall(r"--[\w-]+", cli(*command.split(), "--help-all").out)
        }
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                file,
                anchor,
            )


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_source_file_that_is_named_exists(page):
    for path in re.findall(SOURCE_PATH, page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "src/dlmsteer" / path).exists(), path
