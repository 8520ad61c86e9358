"""Classifier guidance: TTA-Diffusion's gradient steps on the logits, and D-CBG in its first-order and exact forms."""

import threading
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from dlmsteer.attributes.style import Style
from dlmsteer.config import VARIED_TEMPERATURE, Config
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.hardware import trainable_attention
from dlmsteer.models.kernels.fused import can_pack, packed_copy, shallow_copy
from dlmsteer.models.kernels.linear import Int8Weights
from dlmsteer.models.kernels.tensors import true_indexes
from dlmsteer.models.loading import checkpoint_digest
from dlmsteer.models.pretrained import Classifier
from dlmsteer.models.scorers import Scorer
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose
from dlmsteer.options import parse_spec
from dlmsteer.steering import tta
from dlmsteer.steering.base import Control, Steering, TokenContext, View
from dlmsteer.steering.paced import CONSTANTS, PacedBias


class Reader:
    """A classifier, adapted to a denoiser's vocabulary, device and dtype. Of too long a text it reads the end."""

    def __init__(self, classifier: Classifier, backbone: Backbone) -> None:
        self.classifier = classifier
        self._denoiser_vocabulary = backbone.vocabulary
        self._vocabulary = Vocabulary(classifier.tokenizer, classifier.name)
        self._same_vocabulary = self._vocabulary.fingerprint == self._denoiser_vocabulary.fingerprint
        self._opening, self._closing = self._vocabulary.frame
        self._max_text_tokens = classifier.tokenizer.model_max_length - len(self._opening) - len(self._closing)
        translated = None if self._same_vocabulary else self._embed_denoiser_tokens(backbone.dtype).to(backbone.device)
        self._model = classifier.model.to(backbone.device, backbone.dtype)
        self._weights = self._model.get_input_embeddings().weight
        self.cues: dict[str, Tensor] = {}  # by target, kept for `Guidance.cues`
        matrix = self._weights if translated is None else translated
        self.embeddings = pad(matrix, (0, 0, 0, backbone.width - len(matrix)))  # [the denoiser's vocab, hidden]

    def _embed_denoiser_tokens(self, dtype: torch.dtype) -> Tensor:
        """Embed each of the denoiser's tokens as the mean of the classifier's embeddings for its text."""
        pieces = self._vocabulary.encode_all(self._denoiser_vocabulary.texts)
        ids = list(chain.from_iterable(pieces))
        ends = [0, *accumulate(map(len, pieces))]
        weights = self.classifier.model.get_input_embeddings().weight.to("cpu", dtype)  # MPS may lack the operator
        return embedding_bag(torch.tensor(ids), weights, torch.tensor(ends[:-1]), mode="mean")

    def soft_logits(self, embeddings: Tensor, readable: Tensor) -> Tensor:
        """Classify `embeddings` [sequences, length, hidden] at their `readable` positions, differentiably."""
        count_from_end = readable.flip(1).cumsum(dim=1).flip(1)
        readable = readable & (count_from_end <= self._max_text_tokens)
        opening, closing = (self._weights[ids].expand(len(readable), -1, -1) for ids in (self._opening, self._closing))
        # Close up the gaps, so that the classifier reads one text between its special tokens.
        positions, attention = true_indexes(pad(readable, (len(self._opening), len(self._closing)), value=True))
        inputs = torch.cat([opening, embeddings, closing], dim=1)
        inputs = inputs.gather(1, positions[:, :, None].expand(-1, -1, inputs.shape[2]))
        return self._model(inputs_embeds=inputs, attention_mask=attention.long()).logits.float()

    def hard_logits(self, texts: Sequence[Sequence[int]], *, int8: bool = False) -> Tensor:
        """Classify texts of the denoiser's tokens. Under another tokenizer they are spelt out and encoded again."""
        if not self._same_vocabulary:
            texts = self._vocabulary.encode_all([self._denoiser_vocabulary.decode(text).strip() for text in texts])
        ids = [[*self._opening, *text[-self._max_text_tokens :], *self._closing] for text in texts]
        return (self._int8 if int8 else self.classifier).encoded_logits({"input_ids": ids}).to(self.embeddings.device)

    @cached_property
    def _int8(self) -> Classifier:
        packed = copy(self.classifier)
        packed.model = packed_copy(self._model, Int8Weights()) if can_pack(self._model) else self._model
        return packed

    def token_effects(self, texts: Tensor, objective: Callable[[Tensor], Tensor]) -> Tensor:
        """Return what each token adds to the `objective` of the logits, by its mean gradient over `texts`."""
        with torch.enable_grad(), trainable_attention(texts.device):
            embeddings = self.embeddings[texts].requires_grad_()
            total = objective(self.soft_logits(embeddings, torch.ones_like(texts, dtype=torch.bool))).sum()
            return (self.embeddings @ torch.autograd.grad(total, embeddings)[0].mean(dim=(0, 1))).float()


_RANDOM_TEXTS = 96, 6  # how many, and the tokens in each
_CUBE_DIVISOR = 6.0  # makes a token at 3.5 standard deviations weigh 7, as "terrible" does in a score table
_READERS: WeakKeyDictionary[Backbone, dict[Classifier, Reader]] = WeakKeyDictionary()
_READERS_LOCK = threading.Lock()

_BEST_OF_WEIGHT = 3.0  # of the guide's log-probability, when whole texts are ranked


@dataclass(frozen=True, eq=False, kw_only=True)
class Guidance(Steering):
    classifier: Classifier
    is_guide: ClassVar[bool] = True
    most_strength: ClassVar[int] = 1_000_000
    _journal_name = "Guidance"

    def identity(self) -> object:
        return [super().identity(), self.classifier.name, {"weights": self.classifier.digest}]

    def reader(self, backbone: Backbone) -> Reader:
        """Return the classifier as adapted to this model, which is done once."""
        with _READERS_LOCK:
            readers = _READERS.setdefault(backbone, {})
            if self.classifier not in readers:
                private = copy(self.classifier)  # a reader converts it to the backbone's device and dtype
                private.model = shallow_copy(private.model)
                readers[self.classifier] = Reader(private, backbone)
            return readers[self.classifier]

    def log_probs(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return log p(target) and log p(anything else), from the classifier's logits."""
        label = self.classifier.labels.index(self.label)
        if self.classifier.independent_labels:
            logits = pad(logits[:, [label]], (1, 0))  # a sigmoid is a softmax against 0
            label = 1
        by_label = logits.log_softmax(dim=1)
        rest = torch.cat([by_label[:, :label], by_label[:, label + 1 :]], dim=1).logsumexp(dim=1)
        return (rest, by_label[:, label]) if self.away else (by_label[:, label], rest)

    @property
    def style(self) -> Style:
        return self._style_among(self.classifier.labels if len(self.classifier.labels) == 2 else ())

    def log_odds(self, text: str, vocabulary: Vocabulary) -> float:
        return float(torch.sub(*self.log_probs(self.classifier.logits([text]))))

    def scorer(self, backbone: Backbone, config: Config, start: int) -> Scorer:
        classifier = self.reader(backbone).classifier  # on the backbone's device
        return lambda texts: (_BEST_OF_WEIGHT * self.log_probs(classifier.logits(texts))[0]).tolist()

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
        """Return how much each token speaks for the target [vocab], from the classifier's gradient on random texts.

        Only the tails of that ranking are real cues, so its z-scores are cubed.
        """
        reader = self.reader(backbone)
        if self.target not in reader.cues:
            tokens = backbone.bans.isfinite().nonzero()[:, 0]
            draws = torch.randint(len(tokens), _RANDOM_TEXTS, generator=torch.Generator().manual_seed(0))
            token_effects = reader.token_effects(tokens[draws], lambda logits: torch.sub(*self.log_probs(logits)))
            spread, mean = torch.std_mean(token_effects[tokens])
            z_scores = ((token_effects - mean) / spread).nan_to_num()
            reader.cues[self.target] = (z_scores**3 / _CUBE_DIVISOR).clamp(-8, 8)
        return reader.cues[self.target]


@dataclass
class Guides:
    """Turns CLASSIFIER=LABEL[@STRENGTH] strings into guidance, and loads a classifier again only if it has changed."""

    loaded: dict[str, Classifier] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def resolve(self, specs: str | Iterable[str] | None) -> tuple[Steering, ...]:
        guides = []
        for spec in map(parse_spec, [specs] if isinstance(specs, str) else specs or []):
            classifier = self.classifier(spec.name)
            guides.append(spec.applied(Guidance(choose(spec.label, classifier.labels, "label"), classifier=classifier)))
        return tuple(guides)

    def classifier(self, name: str) -> Classifier:
        with self._lock:
            if name not in self.loaded or self.loaded[name].digest != checkpoint_digest(name):
                self.loaded[name] = Classifier(name, "cpu", fast=False)
            return self.loaded[name]


@dataclass
class _Guiding(Control):
    """What all methods of guidance share: the objective, its gradient, and the schedule of the strength."""

    guide: Guidance
    reader: Reader
    config: Config

    def objective(self, logits: Tensor) -> Tensor:
        """Return log p(target) − contrast · log p(rest). At a contrast of 1 it is a margin, which never saturates."""
        target, rest = self.guide.log_probs(logits)
        return target - self.config.guide_contrast * rest

    def strength(self, view: View) -> Tensor:
        """Return each sequence's λ at this point of its run."""
        config = self.config
        progress = view.progress
        shapes = {"constant": torch.ones_like(progress), "rising": progress, "falling": 1 - progress}
        within = (config.guide_start <= progress) & (progress <= config.guide_end)
        full = config.guide_strength if self.guide.strength is None else self.guide.strength
        return within * full * shapes[config.guide_schedule]

    def gradient(self, view: View, guided: Tensor, soft: Tensor | None) -> Tensor:
        """Return ∂objective/∂embedding [sequences, length, hidden], with `soft` embeddings at the view's positions."""
        embeddings = self.reader.embeddings[view.tokens]
        readable = view.readable.clone()
        if soft is not None:
            embeddings[view.owners, view.positions] = soft
            readable[view.owners, view.positions] = True
        with torch.enable_grad(), trainable_attention(guided.device):
            embeddings.requires_grad_()
            total = self.objective(self.reader.soft_logits(embeddings[guided], readable[guided])).sum()
            return torch.autograd.grad(total, embeddings)[0]

    def importance(self, view: View) -> Tensor | None:
        all_sequences = torch.ones_like(view.progress, dtype=torch.bool)
        return tta.token_importance(self.gradient(view, all_sequences, soft=None))

    def confidence(self, view: View) -> Tensor | None:
        texts = [tokens[readable].tolist() for tokens, readable in zip(view.tokens, view.readable, strict=True)]
        return self.guide.log_probs(self.reader.hard_logits(texts))[0].exp()


@dataclass
class _Differentiating(_Guiding):
    """A method whose bias comes from a gradient, which then also gives the step's importance at no cost."""

    last_gradient: Tensor | None = None  # of this step's sequences

    def bias(self, view: View, logits: Tensor) -> Tensor | None:
        self.last_gradient = None
        strength = self.strength(view)
        guided = strength > 0  # [sequences]
        if not guided.any():
            return None
        is_guided = guided[view.owners]  # [positions]
        if is_guided.all():
            return self.shift(view, guided, logits, strength[view.owners, None])
        part = view.at(is_guided)
        bias = torch.zeros_like(logits)
        bias[is_guided] = self.shift(part, guided, logits[is_guided], strength[part.owners, None])
        return bias

    def shift(self, view: View, guided: Tensor, logits: Tensor, strength: Tensor) -> Tensor:
        """Return the bias [positions, vocab] for the `guided` sequences, whose λ is `strength` [positions, 1]."""
        raise NotImplementedError

    def importance(self, view: View) -> Tensor | None:
        if self.last_gradient is None or not len(view.owners):  # no step has just read these tokens
            return super().importance(view)
        return tta.token_importance(self.last_gradient)


class _Gradient(_Differentiating):
    """Takes TTA-Diffusion's guidance step several times over.

    A token's gradient is proportional to its probability, so little is lost by keeping only the top candidates.
    """

    def shift(self, view: View, guided: Tensor, logits: Tensor, strength: Tensor) -> Tensor:
        if not self.config.guide_candidates:
            return self._iterate(view, guided, logits, self.reader.embeddings, strength)
        candidates, ids = logits.topk(min(self.config.guide_candidates, logits.shape[1]))
        shift = self._iterate(view, guided, candidates, self.reader.embeddings[ids], strength)
        return torch.zeros_like(logits).scatter_(1, ids, shift)

    def _iterate(self, view: View, guided: Tensor, logits: Tensor, embeddings: Tensor, strength: Tensor) -> Tensor:
        """Return the sum of the guidance steps on `logits`, over the tokens that have these `embeddings`."""

        def classifier_gradient(inputs: Tensor) -> Tensor:
            self.last_gradient = self.gradient(view, guided, inputs)
            return self.last_gradient[view.owners, view.positions]

        shift = torch.zeros_like(logits)
        for _ in range(self.config.guide_iterations):
            shift += tta.guidance_step(logits + shift, embeddings, classifier_gradient, strength)
        return shift


class _FirstOrder(_Differentiating):
    """D-CBG's approximation: one gradient estimates what every token would gain at every position."""

    def shift(self, view: View, guided: Tensor, logits: Tensor, strength: Tensor) -> Tensor:
        matrix = self.reader.embeddings
        positions = view.owners, view.positions
        expected = tta.soft_embeddings(logits, matrix)  # stands in where there is no token yet
        present = torch.where(view.written[positions][:, None], matrix[view.tokens[positions]], expected)
        self.last_gradient = self.gradient(view, guided, present)
        slope = self.last_gradient[positions]
        return strength * (slope @ matrix.T - (slope * present).sum(dim=1, keepdim=True)).float()


class _Exact(_Guiding):
    """D-CBG: add γ · log p(target | the text with this token in this position), for each candidate."""

    def rescore(self, view: View, logits: Tensor) -> Tensor:
        """Score the likeliest tokens whose probability reaches `floor`, at each position that has several of them."""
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
        """Return the objective for each `tried` candidate among `ids`, with that token put into its text."""
        index, rank = tried.nonzero(as_tuple=True)
        owners = view.owners[index]
        where = torch.arange(len(index), device=ids.device), view.positions[index]
        tokens = view.tokens[owners].index_put(where, ids[index, rank])  # [tried, length]
        readable = view.readable[owners].index_put(where, tried.new_ones(()))
        texts = [[token for token in text if token >= 0] for text in tokens.masked_fill(~readable, -1).tolist()]
        return self.objective(self.reader.hard_logits(texts, int8=self.config.int8))


@dataclass
class _Proposed(_Exact):
    """A bias toward the tokens that speak for the target makes them likely, and the classifier then chooses in context.

    Choosing alone yields neutral text that happens to satisfy it, since the likeliest tokens are seldom such.
    """

    proposer: PacedBias
    suited_temperature = VARIED_TEMPERATURE

    def bias(self, view: View, logits: Tensor) -> Tensor:
        return self.proposer.bias(view, logits) * (self.strength(view) > 0)[view.owners, None]

    def allows(self, token: int, context: TokenContext) -> bool:
        return self.proposer.allows(token, context)
