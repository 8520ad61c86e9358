"""The one interface through which the engine asks a model for predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from dlmsteer.config import Config, FamilyPresets, Values
from dlmsteer.io.storage import cached_arrays
from dlmsteer.models.hardware import cpu_has, free_memory, unplanned_attention
from dlmsteer.models.kernels import hooks, linear
from dlmsteer.models.kernels.cache import CachePool, Page, Pattern, Prefix, Prefixes, Query, Slot
from dlmsteer.models.kernels.fused import Packers, packed_copy, shallow_copy
from dlmsteer.models.kernels.hooks import pulling, with_references
from dlmsteer.models.kernels.linear import Int8Weights
from dlmsteer.models.kernels.packing import KEY_STEP, Packing
from dlmsteer.models.kernels.tensors import by_length, padded, upload
from dlmsteer.models.vocabulary import Vocabulary

_PADDED_TOKENS = 4096
_UNSTATED_WINDOW = 8192  # for models with no position embeddings
_CPU_STEP_TOKENS = 512  # from here on, a CPU's matrix products get little faster
_CPU_STEP_WEIGHTS = 1.5e11  # tokens times weights, which a CPU gets through in a second or two
_CPU_CACHE_BYTES = 5e8
_FREE_SHARE = 0.25  # of a card's free memory, for one step's logits, and again for one caller's cache
_LOGIT_BYTES = 20  # a step holds about five copies of its logits, in float32
_MOST_HELD, _PAGES = 2**17, 4
_CACHED_PREFIXES = 4
_PACKED_WEIGHTS = 2e7, 2.5e9  # a smaller model gains nothing, and a larger one's second copy may not fit in memory


class Backbone(ABC):
    """A transformers model that predicts masked tokens. Each family is a subclass."""

    process = "masked"
    shift: ClassVar[int] = 0  # position i is predicted by the output at i - shift
    block: int | None = None  # attention is causal between blocks of this size, from position 0; None: it is two-way
    is_seeded: ClassVar[bool] = False  # its context is causal instead, and gives each block its first token
    has_own_loop: ClassVar[bool] = False  # transformers' `generate` runs it, and not our engine
    is_packed = False
    stores_openings = False  # on disk. For a helper on a CPU, reading its instructions is most of a short call
    digest = ""  # of the checkpoint, as it was when it loaded
    files: object = None  # what its weights were read from
    reload: Callable[[torch.dtype], Any] | None = None  # loads them again, or gives None if the files have changed
    paper_strength: ClassVar[float] = 0.5  # λ

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        self.stored = module  # as it was loaded, which may not be in its `dtype`
        self.dtype: torch.dtype = module.dtype
        self.vocabulary = vocabulary
        self.shape = module.config.get_text_config()
        self.first_position, self.weights = 0, module.num_parameters()
        self.packer: linear.Packer | None = None  # how `packed` stores the weights; None: it does not
        self.cache, self.prefixes = CachePool(), Prefixes(self.block or 1)
        self.prefix_cache = lru_cache(_CACHED_PREFIXES)(self._read_prefix)
        self.public_prompts: set[tuple[int, ...]] = set()  # they hold no user's words, so their cache may be stored
        self.can_cache = self._can_pack()
        if self.can_cache and self.device.type == "cuda":  # each page costs a call in every layer
            self.cache.page_tokens = self.held_tokens // _PAGES
        self._prepared(module)

    def _prepared(self, module: Any) -> Any:
        module.config.get_text_config().use_cache = False  # we keep our own
        if self.can_cache:
            module.set_attn_implementation(hooks.ATTENTION)
        hooks.install(module.base_model, self._layers_of(module))
        return module.eval().requires_grad_(False)

    @cached_property
    def module(self) -> Any:
        """The stock model. To convert it reads all of its weights, which a run in int8 has no need of."""
        if self.is_packed or self.dtype == self.stored.dtype:
            return self.stored
        return self._prepared(self._copy_in(self.dtype))

    def _copy_in(self, dtype: torch.dtype) -> Any:
        """Read the files again where possible, since whatever is read of `stored` stays in memory."""
        return (self.reload and self.reload(dtype)) or shallow_copy(self.stored, dtype)

    def _can_pack(self) -> bool:
        """Caching and packing both need the model to let us compute its attention."""
        implementation = self.stored.config._attn_implementation
        return bool(self.stored.is_backend_compatible() and implementation in ("sdpa", hooks.ATTENTION))

    @classmethod
    @abstractmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        """Say whether a checkpoint is of this family. `kind` is its config's `model_type`, in lower case."""

    @classmethod
    def load_tokenizer(cls, name: str) -> Any:
        """Load the family's tokenizer, without the weights."""
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    @classmethod
    @abstractmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        """Call `from_pretrained` with `options` on a stock class. `config` is the checkpoint's config.json."""

    @property
    @abstractmethod
    def presets(self) -> FamilyPresets: ...

    @property
    @abstractmethod
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an output."""

    @cached_property
    def mask_id(self) -> int:
        return getattr(self.shape, "mask_token_id", None) or self.vocabulary.tokenizer.mask_token_id

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """Return the tokens that the model needs before and after a text."""
        return [], []

    def output_length(self, prompt: int, config: Config, seed: tuple[int, ...]) -> int:
        """Return how many tokens to write after a prompt of so many."""
        return config.max_new_tokens

    def can_write(self, text: str) -> bool:
        """Say whether an ordinary token with this text may be sampled."""
        return True

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def precision(self) -> str:
        quantising = getattr(self.stored.config, "quantization_config", None)
        if quantising is None:
            return str(self.dtype)
        fields = quantising if isinstance(quantising, dict) else vars(quantising)
        if fields.get("quant_method") == "torchao":
            return type(fields["quant_type"]).__name__
        return f"{self.dtype}, as quantised in the checkpoint"

    @property
    def width(self) -> int:
        """The number of logits, which may exceed the number of tokens."""
        return self.shape.vocab_size

    @property
    def window(self) -> int:
        """The most tokens that one pass can take."""
        return getattr(self.shape, "max_position_embeddings", _UNSTATED_WINDOW) - self.first_position

    @cached_property
    def step_tokens(self) -> int:
        """How many tokens of one caller a step should compute: enough to be efficient, while others wait for it."""
        if (free := free_memory(self.device)) is not None:
            return max(1, min(_PADDED_TOKENS, int(_FREE_SHARE * free / (_LOGIT_BYTES * self.width))))
        if self.device.type != "cpu":
            return _PADDED_TOKENS
        return min(_PADDED_TOKENS, max(_CPU_STEP_TOKENS, int(_CPU_STEP_WEIGHTS / self.weights)))

    @cached_property
    def held_tokens(self) -> int:
        """How many tokens one caller's rows may hold at once, which bounds their cache."""
        heads = self.shape.num_attention_heads
        head_size = getattr(self.shape, "head_dim", None) or self.shape.hidden_size / heads
        width = head_size * (getattr(self.shape, "num_key_value_heads", None) or heads)
        size = 2 * self.shape.num_hidden_layers * width * self.stored.dtype.itemsize
        if (free := free_memory(self.device)) is not None:
            return min(_MOST_HELD, int(_FREE_SHARE * free / size))
        if self.device.type != "cpu":
            return _PADDED_TOKENS
        return min(_PADDED_TOKENS, int(_CPU_CACHE_BYTES / size))

    @cached_property
    def token_texts(self) -> list[str]:
        """What each logit's token adds to running text, with its leading space. It is empty where there is none."""
        return (self.vocabulary.texts + [""] * self.width)[: self.width]

    @cached_property
    def layers(self) -> torch.nn.ModuleList:
        """The transformer blocks, whose outputs are the residual stream. It is empty if they share their weights."""
        return self._layers_of(self.stored)

    def _layers_of(self, model: Any) -> torch.nn.ModuleList:
        trunk = model.base_model
        for module in getattr(trunk, "language_model", trunk).modules():  # and not those of a vision tower
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.shape.num_hidden_layers:
                return module
        return torch.nn.ModuleList()

    @cached_property
    def patterns(self) -> list[Pattern]:
        """Each layer's attention."""
        config = self.shape
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        return [Pattern(config.sliding_window if kind == "sliding_attention" else None, self.block) for kind in kinds]

    @cached_property
    def allowed_ids(self) -> list[int]:
        """The tokens that may be sampled: no control token but a stop, and no id that has no token."""
        vocabulary = self.vocabulary
        ordinary = {token for token in vocabulary.ids.values() if self.can_write(vocabulary.texts[token])}
        allowed = (ordinary - vocabulary.added - {self.mask_id}) | self.stop_ids
        return sorted(allowed.intersection(range(self.width)))

    @cached_property
    def control_ids(self) -> Tensor:
        """The tokens that are not text, on the host."""
        return torch.tensor(sorted(self.vocabulary.added), dtype=torch.long)

    @cached_property
    def bans(self) -> Tensor:
        """0 at the allowed ids, and -inf at the others."""
        bans = torch.full((self.width,), -torch.inf)
        bans[self.allowed_ids] = 0
        return bans.to(self.device)

    @property
    def int8_weights(self) -> Int8Weights:
        is_cached = self.files and self.weights >= _PACKED_WEIGHTS[0]
        source = [self.digest, self.files, str(self.stored.dtype), self.can_cache]
        return Int8Weights(source if is_cached else None)

    @cached_property
    def int8(self) -> "Backbone":
        """This model in int8, where that is faster: on an x86 CPU. Elsewhere, itself."""
        return self._packed_with(self.stored, self.int8_weights)

    @cached_property
    def packed(self) -> "Backbone":
        """This model with packed weights, where that is faster. Its logits differ only by rounding."""
        (least, most), packer = _PACKED_WEIGHTS, self.packer
        return self._packed_with(self.module, lambda _: packer) if packer and least <= self.weights <= most else self

    @property
    def rounding(self) -> Values:
        """int8 as a default, if its family takes that, its precision was left to us, and it is large enough to gain."""
        rounds = self.presets.defaults_to_int8 and self.packer is linear.half and self.weights >= _PACKED_WEIGHTS[0]
        return {"int8": True} if rounds else {}

    def _packed_with(self, source: Any, packers: Packers) -> "Backbone":
        reopen = partial(self._copy_in, source.dtype) if self.weights >= _PACKED_WEIGHTS[0] else None
        if self.is_packed or (module := packed_copy(source, packers, fuse=self.can_cache, reopen=reopen)) is source:
            return self
        return self.around(module)

    def around(self, module: Any) -> "Backbone":
        """Return the backbone of this model's packed `module`."""
        copy = type(self)(module, self.vocabulary)
        copy.weights, copy.digest, copy.dtype, copy.is_packed = self.weights, self.digest, self.dtype, True
        copy.files = self.files
        return copy

    def _read_prefix(self, tokens: tuple[int, ...]) -> Slot:
        """Return the cache entries of a causal model's first tokens, for many inputs to read in place."""

        def read() -> Slot:
            slot = Slot(Page(len(tokens) + -len(tokens) % KEY_STEP, size=1))
            self.predict([Query(tokens, [len(tokens) - 1], range(len(tokens)), slot)])
            return slot

        is_public = any(prompt[: len(tokens)] == tokens for prompt in list(self.public_prompts))
        if not (self.stores_openings and is_public):
            return read()
        key = [
            "opening",
            self.digest,
            self.files,
            torch.__version__,
            torch.backends.cpu.get_cpu_capability(),
            cpu_has("vnni"),
        ]
        stored = cached_arrays("derived", [*key, tokens], lambda: {"entries": read().entries().contiguous().numpy()})
        return Slot.holding(torch.from_numpy(stored["entries"]))

    def expect(self, tokens: Sequence[int]) -> None:
        """Get ready for prompts that begin much as this one does."""
        if self.stores_openings and len(tokens) <= self.window:
            self.prefixes.keep(Prefix(tokens, self.prefix_cache(tuple(tokens))))

    def predict(self, queries: Sequence[Query]) -> Tensor:
        """Return the logits [places, width] at each query's `predicted` columns, in order."""
        if self.can_cache:
            with torch.inference_mode():  # it makes every small call cheaper, but its tensors cannot change later
                packing = Packing(with_references(queries), self.patterns, self.device, separate=self.is_packed)
                logits = self._predict(queries, packing)
            return logits.clone()
        found: dict[int, Tensor] = {}
        for batch in by_length(range(len(queries)), lambda number: len(queries[number].tokens), _PADDED_TOKENS):
            logits = self._predict([queries[number] for number in batch], None)
            found.update(zip(batch, logits.split([len(queries[number].predicted) for number in batch]), strict=True))
        return torch.cat([found[number] for number in range(len(queries))])

    def _predict(self, queries: Sequence[Query], packing: Packing | None) -> Tensor:
        pull, queries = pulling(queries, is_packed=packing is not None), with_references(queries)
        inputs = upload(padded([query.tokens for query in queries], -1), self.device)
        places = torch.tensor([(row, column) for row, query in enumerate(queries) for column in query.predicted])
        rows, columns = upload(places, self.device).T
        visit = hooks.in_turn(pull, shifting([query.shifts for query in queries], packing))
        return self.logits(inputs.clamp(min=0), inputs >= 0, rows, columns, packing=packing, visit=visit)

    def logits(
        self,
        inputs: Tensor,
        attention: Tensor,
        rows: Tensor,
        columns: Tensor,
        *,
        packing: Packing | None = None,
        visit: hooks.LayerVisitor | None = None,
    ) -> Tensor:
        """Predict the tokens at (rows[i], columns[i]). The output head runs at those positions only.

        `inputs` holds ids [batch, length] or embeddings [batch, length, hidden], and `attention` is False
        on padding, which lies only at the ends. The result is float32 [positions, width].
        """
        positions = (attention.cumsum(dim=1) - 1).clamp(min=0) + self.first_position
        columns = (columns - self.shift).clamp(min=0)
        if packing:
            computed = packing.rows, packing.columns
            packed_place = torch.zeros_like(positions).index_put_(computed, torch.arange(len(packing.rows)).to(rows))
            rows, columns = torch.zeros_like(rows), packed_place[rows, columns]
            inputs, attention, positions = (each[computed][None] for each in (inputs, attention, positions))
        arguments = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
        arguments |= {"attention_mask": attention.long(), "position_ids": positions}
        if (self.block or 1) > 1 and not (packing or self.is_seeded):  # the stock model knows no blocks
            allowed = Pattern(block=self.block).allows(positions[:, :, None], positions[:, None])
            arguments["attention_mask"] = (allowed & attention[:, None])[:, None]
        with hooks.passing(hooks.Pass((rows, columns), packing, visit)) as current, unplanned_attention(self.device):
            logits = self.module(**arguments).logits
        return (logits[0] if current.selected else logits[rows, columns]).to(inputs.device, torch.float32)


def known_ids(*entries: int | list[int] | None) -> frozenset[int]:
    """Gather token ids as configs give them: one, several or none."""
    return frozenset(
        token for each in entries if each is not None for token in ([each] if isinstance(each, int) else each)
    )


def shifting(shifts: Sequence[Mapping[int, Tensor]], packing: Packing | None = None) -> hooks.LayerVisitor | None:
    """Return what adds each row's `shifts` [hidden] to its residual stream, or None if no row has any."""

    def add(layer: int, states: Tensor) -> None:
        if some := [own[layer] for own in shifts if layer in own]:
            by_row = torch.stack([own.get(layer, torch.zeros_like(some[0])) for own in shifts]).to(states)
            states += by_row[packing.rows.to(states.device)] if packing else by_row[:, None]

    return add if any(shifts) else None
