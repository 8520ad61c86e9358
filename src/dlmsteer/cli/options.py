"""Options that several commands share, in groups."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dlmsteer import defaults
from dlmsteer.files import read_text
from dlmsteer.words import literal

if TYPE_CHECKING:
    from dlmsteer.attributes.corpus import Example
    from dlmsteer.backbones.base import Backbone
    from dlmsteer.backbones.vocabulary import Vocabulary

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
BatchSize = Annotated[int | None, Option(help="Texts computed at once. Default: as many as make 4,096 tokens.")]
Preset = Annotated[str, Option(help="default, fast (approximate), or paper (as published).")]
TextColumn = Annotated[str | None, Option(help="The column of texts, if its name is not obvious.")]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if its name is not obvious.")]
Bins = Annotated[str | None, Option(help="Cuts a numeric label, as in negative,2.5,_,3.5,positive.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. Default: the best available.")]


def phrases(item: str) -> list[str]:
    """Expand the name of a .txt file into its lines."""
    if not item.lower().endswith(".txt"):
        return [item]
    return [line.strip() for line in read_text(Path(item)).splitlines() if line.strip()]


def patterns(items: list[str] | None) -> list[str]:
    """Each item is a regular expression, or a .txt file of literal phrases."""
    return [item if phrases(item) == [item] else literal(phrases(item)) for item in items or [] if phrases(item)]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses of options: their fields become its flags."""
    own = inspect.signature(command).parameters
    groups = {
        name: p.annotation for name, p in own.items() if isinstance(p.annotation, type) and is_dataclass(p.annotation)
    }
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        built = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
        command(**values, **built)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for name in own for p in flags.get(name, {name: own[name]}).values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


@dataclass
class CorpusOptions:
    corpus: Annotated[Path, Argument(help="Labelled texts: a table, or a folder per class.")]
    text_column: TextColumn = None
    label_column: LabelColumn = None
    group_column: Annotated[str | None, Option(help="Rows that share this column's value belong together.")] = None
    bins: Bins = None

    def read(self, *, labelled: bool = True) -> "Iterator[Example]":
        from dlmsteer.attributes.corpus import read_corpus

        return read_corpus(**asdict(self), labelled=labelled)


@dataclass
class ModelOptions:
    model: Annotated[str, Option(help="A masked LM, LLaDA, Dream, or a folder from train.")] = defaults.MODEL
    device: Device = None
    dtype: Annotated[str | None, Option(help="float32, bfloat16, float16, int8 or int4. Default: by hardware.")] = None
    device_map: Annotated[str | None, Option(help="'auto' spreads the model over all GPUs.")] = None
    compile: Annotated[bool, Option("--compile", help="Apply torch.compile to the feed-forward blocks.")] = False

    @functools.cached_property
    def vocabulary(self) -> "Vocabulary":
        from dlmsteer.backbones.loading import load_vocabulary

        return load_vocabulary(self.model)

    def backbone(self) -> "Backbone":
        from dlmsteer.backbones.loading import load_backbone

        return load_backbone(
            self.vocabulary, device=self.device, dtype=self.dtype, device_map=self.device_map, compile=self.compile
        )


@dataclass
class RunOptions:
    steer: Annotated[
        list[str] | None,
        Option(
            metavar="ATTRIBUTE=CLASS[@STRENGTH]",
            help="Repeatable. ATTRIBUTE is reading-level, politeness, toxicity, sentiment or a file from fit. "
            "A negative strength, or -auto, steers away.",
        ),
    ] = None
    guide: Annotated[
        list[str] | None,
        Option(
            metavar="CLASSIFIER=LABEL[@STRENGTH]", help="Repeatable. Any sequence classifier: a Hub name or a folder."
        ),
    ] = None
    ban: Annotated[list[str] | None, Option(help="Repeatable. A word or phrase never to write, or a .txt of them.")] = (
        None
    )
    input: Annotated[Path | None, Option(help="A .txt with one text a line, or any table that fit reads.")] = None
    output: Annotated[Path | None, Option("--output", "-o", help="A .jsonl file. A killed run resumes.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output instead of resuming it.")] = False
    text_column: TextColumn = None
    samples: Annotated[int, Option(help="Outputs for each input.")] = 1
    seed: Seed = 0
    batch_size: BatchSize = None
    preset: Preset = "default"
    workers: Annotated[int | None, Option(help="Share --input among so many Ray workers, each with a model.")] = None
    ray_address: Annotated[str | None, Option(help="The cluster for --workers. Default: this machine.")] = None
    show: Annotated[bool, Option("--show", help="Watch the text unmask.")] = False
    explain: Annotated[bool, Option("--explain", help="List the tokens that the bias favoured.")] = False
    trace: Annotated[bool, Option("--trace", help="Give JSON that lists each step's tokens.")] = False


@dataclass
class SettingOptions:
    """The fields of `Settings`. None leaves the choice to the preset."""

    max_new_tokens: Annotated[int | None, Option(help="The output's length.")] = None
    min_new_tokens: Annotated[int | None, Option(help="The least length, for models that choose their own.")] = None
    steps: Annotated[int | None, Option(help="Denoising steps for one output. Fewer is faster and rougher.")] = None
    block_size: Annotated[int | None, Option(help="Tokens denoised together.")] = None
    lookahead: Annotated[int | None, Option(help="Extra masks shown after the block.")] = None
    cache: Annotated[bool | None, Option(help="Within a block, recompute only that block.")] = None
    refresh: Annotated[int | None, Option(help="Between blocks, recompute only so many tokens. 0: all.")] = None
    threshold: Annotated[float | None, Option(help="Also commit every token at least this likely. 0: off.")] = None
    int8: Annotated[bool | None, Option(help="On a CPU, compute in int8.")] = None
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None
    top_k: Annotated[int | None, Option(help="Draw from the K likeliest tokens; 0 for all.")] = None
    top_p: Annotated[float | None, Option(help="Draw from the likeliest tokens that have this mass.")] = None
    order: Annotated[str | None, Option(help="Unmask by confidence, margin, entropy or random.")] = None
    eos_last: Annotated[bool | None, Option(help="Unmask last where the model wants to stop.")] = None
    stop_at_sentence: Annotated[bool | None, Option("--stop-at-sentence", help="End with the first sentence.")] = None
    clip: Annotated[float | None, Option(help="τ, the largest token score that counts.")] = None
    pace: Annotated[float | None, Option(help="How densely to place cues. 0: the paper's constant bias.")] = None
    floor: Annotated[float | None, Option(help="Boost no token less likely than this share of the best. 0: off.")] = (
        None
    )
    layers: Annotated[str | None, Option(help="Where activation steering acts, such as 14-21.")] = None
    allocation: Annotated[
        str | None,
        Option(help="Each token's timestep: constant, linear, linear-reverse, random, adaptive or shuffled."),
    ] = None
    allocation_alpha: Annotated[float | None, Option(help="α of adaptive allocation. 1 is constant.")] = None
    allocation_warmup: Annotated[int | None, Option(help="First steps that use constant allocation.")] = None
    monotone: Annotated[bool | None, Option(help="Never raise a token's timestep.")] = None
    revisions: Annotated[int | None, Option(help="Masked models: rounds of masking again and rewriting.")] = None
    time_start: Annotated[float | None, Option(help="t/T at the first step or revision.")] = None
    time_end: Annotated[float | None, Option(help="t/T after the last.")] = None
    time_power: Annotated[float | None, Option(help="Over 1, more of the steps fall at low noise.")] = None
    guide_method: Annotated[str | None, Option(help="gradient, first-order or exact.")] = None
    guide_strength: Annotated[float | None, Option(help="λ or γ, for a guide that gives none.")] = None
    guide_iterations: Annotated[int | None, Option(help="Gradient steps in each denoising step.")] = None
    guide_candidates: Annotated[int | None, Option(help="Tokens that a guide weighs at each place; 0 for all.")] = None
    guide_contrast: Annotated[float | None, Option(help="How hard to push the other classes down.")] = None
    guide_schedule: Annotated[str | None, Option(help="The strength is constant, rising or falling.")] = None
    guide_start: Annotated[float | None, Option(help="Guide from this share of the run on.")] = None
    guide_end: Annotated[float | None, Option(help="Guide up to this share of the run.")] = None
    guide_on: Annotated[str | None, Option(help="The guide reads the whole text, or the output.")] = None
    one_guide: Annotated[bool | None, Option(help="Draw one of the guides at each step, instead of adding all.")] = None
