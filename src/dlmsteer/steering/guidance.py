"""Classifier guidance: TTA-Diffusion's gradient steps on the logits, and D-CBG in its first-order and exact forms."""

import threading
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlmsteer.kernels.packed_copy import shallow_copy
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.checkpoints import checkpoint_digest
from dlmsteer.models.classifier import Classifier
from dlmsteer.models.hardware import trainable_attention
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose
from dlmsteer.options.presets import VARIED_TEMPERATURE
from dlmsteer.options.settings import Config
from dlmsteer.options.specs import parse_spec
from dlmsteer.scoring.base import Scorer
from dlmsteer.steering import tta
from dlmsteer.steering.base import Control, Steering, TokenContext, View
from dlmsteer.steering.guide_input import Reader
from dlmsteer.steering.paced import CONSTANTS, PacedBias
from dlmsteer.styles.style import Style

_PROBES = 96, 6  # texts, and tokens in each
_CUBE = 6.0  # makes a token at 3.5 standard deviations weigh 7, as a table's strong cue does
_READERS: WeakKeyDictionary[Backbone, dict[Classifier, Reader]] = WeakKeyDictionary()
_READERS_LOCK = threading.Lock()

_SEARCH_WORTH = 3.0  # nats for each of the guide's log-probability


@dataclass(frozen=True, eq=False, kw_only=True)
class Guidance(Steering):
    classifier: Classifier
    is_guide: ClassVar[bool] = True
    most_strength: ClassVar[int] = 1_000_000

    def identity(self) -> object:
        return [super().identity(), self.classifier.name, {"weights": self.classifier.digest}]

    def reader(self, backbone: Backbone) -> Reader:
        with _READERS_LOCK:
            readers = _READERS.setdefault(backbone, {})
            if self.classifier not in readers:
                own = copy(self.classifier)  # a reader converts it to the backbone's device and dtype
                own.model = shallow_copy(own.model)
                readers[self.classifier] = Reader(own, backbone)
            return readers[self.classifier]

    def log_probs(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return log p(target) and log p(anything else), from the classifier's logits."""
        label = self.classifier.labels.index(self.label)
        if self.classifier.independent_labels:
            logits, label = pad(logits[:, [label]], (1, 0)), 1
        chances = logits.log_softmax(dim=1)
        own, rest = chances[:, label], torch.cat([chances[:, :label], chances[:, label + 1 :]], dim=1).logsumexp(dim=1)
        return (rest, own) if self.away else (own, rest)

    @property
    def style(self) -> Style:
        return self._style_among(self.classifier.labels if len(self.classifier.labels) == 2 else ())

    def log_odds(self, text: str, vocabulary: Vocabulary) -> float:
        return float(torch.sub(*self.log_probs(self.classifier.logits([text]))))

    def scorer(self, backbone: Backbone, config: Config, start: int) -> Scorer:
        classifier = self.reader(backbone).classifier  # on the backbone's device
        return lambda texts: (_SEARCH_WORTH * self.log_probs(classifier.logits(texts))[0]).tolist()

    def bind(self, backbone: Backbone, config: Config) -> Control:
        reader = self.reader(backbone)
        if config.guide_method != "exact":
            return (_Gradient if config.guide_method == "gradient" else _FirstOrder)(self, reader, config)
        strength = config.guide_strength if self.strength is None else self.strength
        if config.pace == 0 or not strength:
            return _Exact(self, reader, config)
        pace = config.pace or CONSTANTS.cues_alone.pace
        proposer = PacedBias(self.cues(backbone), CONSTANTS.cues_alone.strength * strength, pace, backbone)
        return _Proposed(self, reader, config, proposer)

    def cues(self, backbone: Backbone) -> Tensor:
        """Return weights [vocab] like a table's, from how the classifier leans on texts of random tokens.

        Only the tails of that ranking are real cues, so it is cubed.
        """
        reader = self.reader(backbone)
        if self.target not in reader.cues:
            tokens = backbone.bans.isfinite().nonzero()[:, 0]
            draws = torch.randint(len(tokens), _PROBES, generator=torch.Generator().manual_seed(0))
            leanings = reader.leanings(tokens[draws], lambda logits: torch.sub(*self.log_probs(logits)))
            spread, mean = torch.std_mean(leanings[tokens])
            reader.cues[self.target] = (((leanings - mean) / spread).nan_to_num() ** 3 / _CUBE).clamp(-8, 8)
        return reader.cues[self.target]


@dataclass
class Guides:
    """Turns CLASSIFIER=LABEL[@STRENGTH] strings into guidance, and loads a classifier again only if it has changed."""

    loaded: dict[str, Classifier] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def resolve(self, specs: str | Iterable[str] | None) -> tuple[Steering, ...]:
        found = []
        for spec in map(parse_spec, [specs] if isinstance(specs, str) else specs or []):
            with self._lock:
                if spec.name not in self.loaded or self.loaded[spec.name].digest != checkpoint_digest(spec.name):
                    self.loaded[spec.name] = Classifier(spec.name, "cpu", fast=False)
            classifier = self.loaded[spec.name]
            found.append(spec.applied(Guidance(choose(spec.label, classifier.labels, "label"), classifier=classifier)))
        return tuple(found)


@dataclass
class _Guiding(Control):
    guide: Guidance
    reader: Reader
    config: Config

    def objective(self, logits: Tensor) -> Tensor:
        """With a contrast of 1 this is the margin between the classes, which does not saturate."""
        own, rest = self.guide.log_probs(logits)
        return own - self.config.guide_contrast * rest

    def strength(self, view: View) -> Tensor:
        """Return each row's λ at this point of its run."""
        config, progress = self.config, view.progress
        shapes = {"constant": torch.ones_like(progress), "rising": progress, "falling": 1 - progress}
        within = (config.guide_start <= progress) & (progress <= config.guide_end)
        full = config.guide_strength if self.guide.strength is None else self.guide.strength
        return within * full * shapes[config.guide_schedule]

    def gradient(self, view: View, rows: Tensor, soft: Tensor | None) -> Tensor:
        """Return ∂objective/∂embedding [rows, length, hidden] for the `rows` mask, with `soft` at the places."""
        embeddings, readable = self.reader.embeddings[view.tokens], view.readable.clone()
        if soft is not None:
            embeddings[view.owners, view.positions], readable[view.owners, view.positions] = soft, True
        with torch.enable_grad(), trainable_attention(rows.device):
            embeddings.requires_grad_()
            total = self.objective(self.reader.soft_logits(embeddings[rows], readable[rows])).sum()
            return torch.autograd.grad(total, embeddings)[0]

    def importance(self, view: View) -> Tensor | None:
        every_row = torch.ones_like(view.progress, dtype=torch.bool)
        return tta.token_importance(self.gradient(view, every_row, None))

    def confidence(self, view: View) -> Tensor | None:
        texts = [tokens[readable].tolist() for tokens, readable in zip(view.tokens, view.readable, strict=True)]
        return self.guide.log_probs(self.reader.hard_logits(texts))[0].exp()


@dataclass
class _Differentiating(_Guiding):
    """A method whose bias comes from a gradient, which then also gives the step's importance at no cost."""

    last: Tensor | None = None  # the gradient of this step's rows

    def bias(self, view: View, logits: Tensor) -> Tensor | None:
        strength, self.last = self.strength(view), None
        if not (rows := strength > 0).any():
            return None
        mine = rows[view.owners]
        if mine.all():
            return self.shift(view, rows, logits, strength[view.owners, None])
        part = view.at(mine)
        return torch.zeros_like(logits).index_put_(
            (mine,), self.shift(part, rows, logits[mine], strength[part.owners, None])
        )

    def shift(self, view: View, rows: Tensor, logits: Tensor, strength: Tensor) -> Tensor:
        raise NotImplementedError

    def importance(self, view: View) -> Tensor | None:
        if self.last is None or not len(view.owners):  # no step has just read these tokens
            return super().importance(view)
        return tta.token_importance(self.last)


class _Gradient(_Differentiating):
    """Takes TTA-Diffusion's guidance step several times over.

    A token's gradient is proportional to its probability, so little is lost by keeping only the top candidates.
    """

    def shift(self, view: View, rows: Tensor, logits: Tensor, strength: Tensor) -> Tensor:
        if not self.config.guide_candidates:
            return self._iterate(view, rows, logits, self.reader.embeddings, strength)
        candidates, ids = logits.topk(min(self.config.guide_candidates, logits.shape[1]))
        shift = self._iterate(view, rows, candidates, self.reader.embeddings[ids], strength)
        return torch.zeros_like(logits).scatter_(1, ids, shift)

    def _iterate(self, view: View, rows: Tensor, logits: Tensor, embeddings: Tensor, strength: Tensor) -> Tensor:
        def classifier_gradient(inputs: Tensor) -> Tensor:
            self.last = self.gradient(view, rows, inputs)
            return self.last[view.owners, view.positions]

        shift = torch.zeros_like(logits)
        for _ in range(self.config.guide_iterations):
            shift += tta.guidance_step(logits + shift, embeddings, classifier_gradient, strength)
        return shift


class _FirstOrder(_Differentiating):
    """D-CBG's approximation: one gradient estimates what every token would gain at every place."""

    def shift(self, view: View, rows: Tensor, logits: Tensor, strength: Tensor) -> Tensor:
        matrix, places = self.reader.embeddings, (view.owners, view.positions)
        expected = tta.soft_embeddings(logits, matrix)  # stands in where there is no token yet
        present = torch.where(view.written[places][:, None], matrix[view.tokens[places]], expected)
        self.last = self.gradient(view, rows, present)
        slope = self.last[places]
        return strength * (slope @ matrix.T - (slope * present).sum(dim=1, keepdim=True)).float()


class _Exact(_Guiding):
    """D-CBG: add γ · log p(target | the text with this token in this place), for each candidate."""

    def rescore(self, view: View, logits: Tensor) -> Tensor:
        strength = self.strength(view)[view.owners]
        values, ids = logits.topk(min(self.config.guide_candidates or logits.shape[1], logits.shape[1]))
        tried = values.isfinite() & (strength > 0)[:, None]
        tried &= values.softmax(dim=1) >= self.config.floor
        tried &= tried.sum(dim=1, keepdim=True) > 1
        if not tried.any():
            return logits
        gains = torch.full_like(values, torch.inf).masked_scatter(tried, self.scores(view, ids, tried))
        # A token that was not tried counts as the worst that was.
        lift = (gains - gains.amin(dim=1, keepdim=True)).masked_fill(~tried, 0)
        return logits.scatter_add(1, ids, strength[:, None] * lift)

    def scores(self, view: View, ids: Tensor, tried: Tensor) -> Tensor:
        place, rank = tried.nonzero(as_tuple=True)
        owners, where = view.owners[place], (torch.arange(len(place), device=ids.device), view.positions[place])
        tokens = view.tokens[owners].index_put(where, ids[place, rank])
        readable = view.readable[owners].index_put(where, tried.new_ones(()))
        texts = [[token for token in row if token >= 0] for row in tokens.masked_fill(~readable, -1).tolist()]
        return self.objective(self.reader.hard_logits(texts, int8=self.config.int8))


@dataclass
class _Proposed(_Exact):
    """The classifier's own cues propose tokens, and it chooses among them in context.

    Choosing alone yields neutral text that happens to satisfy it, since the likeliest tokens seldom hold a cue.
    """

    proposer: PacedBias
    suited_temperature = VARIED_TEMPERATURE

    def bias(self, view: View, logits: Tensor) -> Tensor:
        return self.proposer.bias(view, logits) * (self.strength(view) > 0)[view.owners, None]

    def allows(self, token: int, context: TokenContext) -> bool:
        return self.proposer.allows(token, context)
