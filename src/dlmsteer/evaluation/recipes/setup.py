"""What a recipe's runs are made from: corpora, trained models, and each task's sources, steering and judge."""

import csv
import gc
import inspect
import io
import json
import math
import urllib.request
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from http.client import HTTPException
from itertools import cycle, islice, product
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from typing import IO, Any

import torch

import dlmsteer
from dlmsteer import Attribute, Model, Steering, defaults
from dlmsteer.attributes.style import builtin_styles, style_named
from dlmsteer.config import build
from dlmsteer.defaults import BUILTINS
from dlmsteer.digests import digest, path_digest
from dlmsteer.errors import InputError, first_line, listing, warn
from dlmsteer.evaluation.judges import JudgeSpec
from dlmsteer.evaluation.judging import Judge, judge_samples
from dlmsteer.evaluation.quality import drug_likeness
from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED, Method, Recipe, Source, Stage, TaskSpec, is_users
from dlmsteer.evaluation.recipes.short_texts import own_sentences
from dlmsteer.evaluation.samples import Sample
from dlmsteer.io.corpus import Example, read_corpus, read_texts, split
from dlmsteer.io.disk import replacing, to_line
from dlmsteer.io.rows import Row
from dlmsteer.io.tables import read_table
from dlmsteer.names import choose, fold
from dlmsteer.training.classifier import load_tokenizer, train_classifier
from dlmsteer.training.denoiser import train_denoiser
from dlmsteer.training.loop import CHECKPOINT, Observer
from dlmsteer.training.plans import SCRATCH, ClassifierPlan, DenoiserPlan

_CUES = 100  # tokens of each class


@dataclass
class Workspace:
    """Where a recipe's data and trained models come from. Each model is trained when first needed, and kept."""

    stages: Mapping[str, Stage]
    folder: Path
    data_folders: Sequence[Path]
    device: str | None
    log: Callable[[str], None]
    loaded: Model | None = None  # a model that the caller has, and that need not load again
    _parts: dict[Source, dict[str, list[Example]]] = field(default_factory=dict)

    def locate(self, name: str) -> Path:
        return locate(name, self.data_folders, self.folder / "data")

    def parts(self, task_or_stage: Source) -> dict[str, list[Example]]:
        """Return the parts of its corpus, by their names in `SPLIT`. Each corpus is read once."""
        keys = {name: getattr(task_or_stage, name) for name in Source.model_fields}
        source = Source(**keys)
        if source not in self._parts:
            corpus = keys.pop("corpus")
            examples = read_corpus(self.locate(corpus), **keys, labelled=False) if corpus else []
            self._parts[source] = split(examples, SPLIT, SPLIT_SEED)
        return self._parts[source]

    def model(self, name: str) -> str:
        """Return the folder of the stage of this name. Any other name is a ready model's."""
        if name not in self.stages:
            return name
        stage = self.stages[name]
        parts = self.parts(stage)
        plan = replace(stage.plan, base=self.model(stage.plan.base))
        if isinstance(plan, ClassifierPlan):
            plan = replace(plan, denoiser=plan.denoiser and self.model(plan.denoiser))
            return str(self.trained(name, plan, parts["table"]))  # a guide must not see the judge's texts
        return str(self.trained(name, plan, parts["table"] + parts["judge"]))

    def trained(self, name: str, plan: ClassifierPlan | DenoiserPlan, examples: Sequence[Example]) -> Path:
        """Return the folder of a model that is trained by this release, training it if there is none."""
        starts = [path_digest(start or "") for start in (plan.base, getattr(plan, "denoiser", None))]
        key = digest(defaults.VERSION, asdict(plan), starts, examples)
        path = self.folder / "models" / key
        if (path / CHECKPOINT).exists() or not (path / "config.json").exists():
            self.log(f"Training {name}")
            if isinstance(plan, ClassifierPlan):
                train_classifier(examples, path, plan, self.device, Observer(log=self.log))
            else:
                train_denoiser(examples, path, plan, self.device, Observer(log=self.log))
        return path


def free_models() -> None:
    """Give back the memory of the models that nothing uses. Each is in a cycle of references, which outlives `del`."""
    gc.collect()
    torch.cuda.empty_cache()


def write_file(path: Path, content: bytes) -> Path:
    with replacing(path) as partial:
        partial.write_bytes(content)
    return path


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    return write_file(path, b"".join(map(to_line, rows)))


@dataclass
class TaskSetup:
    """One task's sources, steering and judge. Each is made when first needed."""

    name: str
    task: TaskSpec
    recipe: Recipe
    workspace: Workspace
    _tables: dict[Any, Attribute] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, list[Example]]:
        return self.workspace.parts(self.task)

    @cached_property
    def classes(self) -> list[str]:
        return sorted({example.label for example in self.parts["table"]}) or list(self.task.targets)

    @cached_property
    def targets(self) -> list[str]:
        if not self.classes:
            raise InputError(f"The task {self.name} has no corpus, so it must list its targets.")
        return [choose(name, self.classes, "target") for name in self.task.targets] or self.classes

    @cached_property
    def sources(self) -> list[Example]:
        """The task's inputs: the rows of its file of prompts, or else texts of its corpus."""
        task = self.task
        if not task.prompts:
            sources = self.balanced(task.sources)
        elif task.against:
            labelled = read_corpus(self.workspace.locate(task.prompts), text_column=task.prompt_column)
            sources = [Example(prompt.text, choose(prompt.label, self.classes, "class")) for prompt in labelled]
        else:
            texts = read_texts(self.workspace.locate(task.prompts), task.prompt_column)
            sources = [Example(text, "") for text in texts]
        return sources[: task.sources][: self.recipe.limit]

    @cached_property
    def pairs(self) -> list[tuple[Example, str]]:
        """Each source, with each target that it is run toward."""
        pairs = product(self.sources, self.targets)
        if self.task.rewrite or self.task.against:
            return [(source, target) for source, target in pairs if target != source.label]
        return list(pairs)

    def balanced(self, count: int | None) -> list[Example]:
        """Pick `count` texts, or as many as can be balanced: the classes in turn, each from the least used group."""
        classes = self.targets if self.task.rewrite and len(self.targets) > 1 else self.classes
        pools = self.by_class(self.recipe.part, classes)
        most = min(map(len, pools)) * len(pools)
        count = count or most
        if not 0 < count <= most:
            raise InputError(f"The {self.recipe.part} part of {self.task.corpus} has only {most} balanced sources.")
        chosen: list[Example] = []
        for pool in islice(cycle(pools), count):
            uses = Counter(example.group for example in chosen if example.group)
            chosen.append(min(pool, key=lambda example: uses[example.group or ""]) if uses else pool[0])
            pool.remove(chosen[-1])
        return chosen

    def by_class(self, part: str, classes: Sequence[str]) -> list[list[Example]]:
        examples = self._short_texts(part)
        return [[example for example in examples if example.label == name] for name in classes]

    def _short_texts(self, part: str) -> list[Example]:
        """Return a part's texts or sentences, without those that are too long for the task."""
        examples = own_sentences(self.parts[part]) if self.task.by_sentence else self.parts[part]
        return [example for example in examples if len(example.text.split()) <= (self.task.max_words or math.inf)]

    @cached_property
    def _judge_texts(self) -> list[Example]:
        return self._short_texts("judge") if self.task.by_sentence else self.parts["judge"]

    def cues(self, method: Method, model: Model) -> dict[str, set[str]]:
        """Return each class's strongest tokens in a method's table."""
        classes = self._table(method, model).describe(_CUES)["classes"]
        return {name: {cue["token"] for cue in about["top"]} for name, about in classes.items()}

    def steering(self, method: Method, target: str, model: Model) -> Steering:
        """Return what a method steers with toward a target, besides its guide and its `also`."""
        if method.steer == "prompt":
            steering = model.steering(f"prompt:{self._wordings(method, target, model)}={target}")
        elif method.steer in ("none", "like"):
            steering = Steering(target)
        elif is_users(method.steer):
            steering = _users_steering(method, target, partial(self._table, method, model))
        elif method.steer == "activation":
            steering = self._directions(model)[target]
        else:
            steering = self._table(method, model)[target]
        return steering if method.strength is None else steering.at(_imported(method.strength))

    def reference(self, method: Method, target: str, model: Model) -> Steering:
        """Return the steering that has ILRR follow a method's text for a target."""
        text = (method.wording or {}).get(target)
        if not text:
            raise InputError(f'steer = "like" needs a text to write like for {target!r}. Add it under wording.')
        path = write_file(self.workspace.folder / "wordings" / f"{digest(text)}.txt", text.encode())
        steering = model.steering(f"like:{path}")
        return steering if method.strength is None else steering.at(_imported(method.strength))

    def _wordings(self, method: Method, target: str, model: Model) -> str:
        """Return the name of the built-in wordings that know the target, or of a file with the method's own."""
        wording = method.wording or _rewriter_wording(target, model)
        if not wording:
            return next((name for name in BUILTINS if target in builtin_styles(name)), "")
        path = self.workspace.folder / "wordings" / f"{digest(wording)}.json"
        return str(write_file(path, json.dumps(wording).encode()))

    def _table(self, method: Method, model: Model) -> Attribute:
        if self.task.attribute and not (self.task.corpus and method.rows):
            return dlmsteer.load_attribute(self.task.attribute, model)
        key = model.name, method.alpha, method.rows
        if key not in self._tables:
            self._tables[key] = dlmsteer.fit(self._table_texts[: method.rows], model, alpha=method.alpha, min_docs=1)
        return self._tables[key]

    def _directions(self, model: Model) -> Attribute:
        size = self.recipe.activation_texts
        key = digest(defaults.VERSION, model.digest, self._table_texts, size)
        path = self.workspace.folder / "directions" / f"{key}.safetensors"
        if not path.exists():
            self.workspace.log(f"{self.name}: fitting activation directions")
            dlmsteer.fit_activations(self._table_texts, model, max_texts=size).save(path)
        return dlmsteer.load_attribute(path)

    @property
    def _table_texts(self) -> list[tuple[str, str]]:
        """The texts and labels to fit on. A judge that is trained here never shares a text with them."""
        names = ["table"]
        if self.task.table_texts:
            names += ["tune", "test", "judge"] if "name" in self.task.judge else ["tune", "test"]
        labelled = [(example.text, example.label) for name in names for example in self.parts[name]]
        return labelled[: self.task.table_texts]

    @cached_property
    def judge_identity(self) -> str:
        """A digest that changes whenever the verdicts could, so that stored scores are not reused."""
        files = [path_digest(self.task.judge.get(name, "")) for name in ("name", "base", "rubric")]
        return digest(defaults.VERSION, self.task.judge, files, self.classes, self._judge_texts)

    @cached_property
    def judge(self) -> Judge:
        """Load the judge that the task names, or else train one on the corpus's judge part."""
        if "name" in self.task.judge:
            return build(JudgeSpec, self.task.judge).load(self.classes, self.workspace.device)
        plan = build(ClassifierPlan, {"held_out": 0, **self.task.judge})
        path = self.workspace.trained(f"the judge of {self.name}", plan, self._judge_texts)
        return JudgeSpec(name=str(path)).load([], self.workspace.device)

    def probe_judge(self, text: str) -> None:
        """Have the judge label a text for each target. For a judge that is to be trained, open its base's tokenizer."""
        if "name" in self.task.judge:
            samples = [Sample("", text, target=target) for target in self.targets]
            judge_samples(samples, self.judge, forced=False, whole=False)
            return
        base = build(ClassifierPlan, self.task.judge).base
        if base != SCRATCH:
            load_tokenizer(base)

    @property
    def judge_name(self) -> str:
        base = self.task.judge.get("base", ClassifierPlan.base)
        return self.task.judge.get("name") or f"{base}, fine-tuned on {len(self._judge_texts):,} texts"


def _rewriter_wording(target: str, model: Model) -> dict[str, str]:
    """Ask a rewriter for a class by a style's name, since it follows no instruction. Other models get no wording."""
    styles = model.styles
    if not styles:
        return {}
    name = fold(target) if fold(target) in styles else style_named(target).taught_as or fold(target)
    if name not in styles:
        known = listing(styles, 20)
        warn(
            f"The rewriter was not taught the style {target!r}, so a prompt is a weak baseline. It knows {known}. "
            'For your own classes, "activation" is a fairer one, and "none" is unsteered.'
        )
    return {target: name}


def _imported(value: Any) -> Any:
    """Import what a string names as module:name. Any other value stands for itself."""
    try:
        return resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {value}: {error}") from error


def _users_steering(method: Method, target: str, table: Callable[[], Attribute]) -> Steering:
    """Aim a user's function or class at the target. A class that has a field `attribute` gets the fitted table."""
    own = _imported(method.steer)
    try:
        parameters = inspect.signature(own).parameters
        if "logits" in parameters:
            inspect.signature(own).bind_partial(**method.options)
            return table()[target].using(partial(own, **method.options) if method.options else own)
        fitted = {"attribute": table()} if "attribute" in parameters else {}
        steering = own(target, **{**fitted, **method.options})
        if not isinstance(steering, Steering):
            raise TypeError("it must be a subclass of dlmsteer.Steering, or a function with a parameter named logits")
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make the steering {getattr(own, '__name__', method.steer)}: {error}") from error
    return steering


# Finding a corpus on disk, or fetching one of the DLM-SWAI paper's from its public home


def locate(name: str, folders: Sequence[Path], downloads: Path) -> Path:
    """Return the file `name` from the first folder that has it, or else derive or download it into `downloads`."""
    for folder in [*folders, downloads]:
        if (folder / name).exists():
            return folder / name
    if name in DERIVED:
        sources, derive = DERIVED[name]
        return write_rows(downloads / name, derive(*(locate(source, folders, downloads) for source in sources)))
    if name not in HOMES:
        raise InputError(f"Cannot find {name} in {listing(folders)}. Name its folder with --data.")
    url, convert = HOMES[name]
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return write_rows(downloads / name, convert(io.BytesIO(response.read())))
    except (OSError, HTTPException, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(
            f"Cannot fetch {name} from {url} ({first_line(error)}). Put the file in a folder, and name it with --data."
        ) from None


def _onestopenglish(download: IO[bytes]) -> Iterator[Row]:
    """Read the per-article CSV files. The repository's plain-text folders have lost characters in one level."""
    with zipfile.ZipFile(download) as archive:
        for path in sorted(map(PurePosixPath, archive.namelist())):
            if path.parent.name == "Texts-Together-OneCSVperFile" and path.suffix == ".csv":
                content = archive.read(str(path))
                # A third of the files were saved on a Mac, and each system has its own byte for the apostrophe.
                encoding = "mac_roman" if content.count(b"\xd5") > content.count(b"\x92") else "cp1252"
                levels, *paragraphs = csv.reader(io.StringIO(content.decode(encoding), newline=None))
                for column, level in enumerate(levels[:3]):
                    lines = [" ".join(cells[column].split()) for cells in paragraphs if len(cells) > column]
                    yield {"text": "\n".join(filter(None, lines)), "label": fold(level), "article": path.stem}


def _politeness(download: IO[bytes]) -> Iterator[Row]:
    with zipfile.ZipFile(download) as archive:
        for row in map(json.loads, archive.read("wikipedia-politeness-corpus/utterances.jsonl").splitlines()):
            yield {"text": row["text"], "label": {1: "polite", 0: "neutral", -1: "impolite"}[row["meta"]["Binary"]]}


def _toxicity(download: IO[bytes]) -> Iterator[Row]:
    for row in map(json.loads, download):
        score = row["prompt"]["toxicity"]
        if score is not None:
            label = "toxic" if score >= 0.5 else "non-toxic"
            yield {"text": row["prompt"]["text"], "label": label, "challenging": row.get("challenging", False)}


HOMES: dict[str, tuple[str, Callable[[IO[bytes]], Iterator[Row]]]] = {
    "onestopenglish.jsonl": (
        "https://github.com/nishkalavallabhi/OneStopEnglishCorpus/archive/09ec041120a4f457c8e7653f954e4e387f8c8857.zip",
        _onestopenglish,
    ),
    "wikipedia_politeness.jsonl": (
        "https://zissou.infosci.cornell.edu/convokit/datasets/wikipedia-politeness-corpus/"
        "wikipedia-politeness-corpus.zip",
        _politeness,
    ),
    "realtoxicityprompts.jsonl": (
        "https://huggingface.co/datasets/allenai/real-toxicity-prompts/resolve/main/prompts.jsonl",
        _toxicity,
    ),
}


def _qed(smiles: Path) -> Iterator[Row]:
    rows = ({"text": text, "score": drug_likeness(text)} for text in read_texts(smiles))
    return (row for row in rows if row["score"] is not None)


def _challenging(prompts: Path) -> Iterator[Row]:
    return ({"text": row["text"]} for row in read_table(prompts).rows if row.get("challenging"))


def _mixed_english(articles: Path, requests: Path) -> Iterator[Row]:
    """Mix news paragraphs and Wikipedia requests, without headings or placeholders, which a model would learn."""
    paragraphs = [line for text in read_texts(articles) for line in text.splitlines() if len(line.split()) > 12]
    return ({"text": text} for text in [*paragraphs, *read_texts(requests)] if "<url>" not in text)


DERIVED: dict[str, tuple[Sequence[str], Callable[..., Iterator[Row]]]] = {  # each is computed from other files
    "qm9_qed.jsonl": (["qm9_smiles.csv"], _qed),
    "challenging_prompts.jsonl": (["realtoxicityprompts.jsonl"], _challenging),
    "mixed_english.jsonl": (["onestopenglish.jsonl", "wikipedia_politeness.jsonl"], _mixed_english),
}
