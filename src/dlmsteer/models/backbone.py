"""`Backbone`, the one interface through which the engine asks a model for predictions."""

import gc
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, Self

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from dlmsteer.config import Config, FamilyPresets, Values
from dlmsteer.io.storage import cached_arrays
from dlmsteer.models.footprint import VERY_LARGE, Plan
from dlmsteer.models.hardware import cpu_has, free_memory, unplanned_attention
from dlmsteer.models.kernels import hooks, linear
from dlmsteer.models.kernels.cache import CachePool, Page, Prefix, PrefixCache, Query, Slot
from dlmsteer.models.kernels.fused import (
    Packers,
    can_fuse,
    can_pack,
    fused_copy,
    packed_copy,
    shallow_copy,
    widened_copy,
)
from dlmsteer.models.kernels.graphs import LOGITS_STEP, MOST_TOKENS, Graphs
from dlmsteer.models.kernels.packing import KEY_STEP, Packing, Pattern
from dlmsteer.models.kernels.tensors import by_length, padded, upload
from dlmsteer.models.kernels.visitors import visitor_of
from dlmsteer.models.vocabulary import Vocabulary

# On a CUDA card, transformers would else download kernels from the Hub and run them.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}
_BATCH_TOKENS = 4096
_UNSTATED_WINDOW = 8192  # for models with no position embeddings
_CPU_STEP_TOKENS = 512  # from here on, a CPU's matrix products get little faster
_CPU_STEP_WORK = 1.5e11  # tokens times parameters, which a CPU gets through in a second or two
_CPU_CACHE_BYTES = 5e8
_GPU_SHARE = 0.25  # of a card's free memory, for one step's logits, and again for one caller's KV cache
_GPU_MOST_HELD = 2**17  # tokens
_GPU_PAGES = 4  # that one caller's KV cache fills. Each costs a call in every layer
_LOGIT_BYTES = 20  # a step holds about five copies of its logits, in float32
_PREFILLED_PREFIXES = 4
_PACKED_WEIGHTS = 2e7, VERY_LARGE  # parameters. A smaller model gains nothing, and a larger one's copy may not fit


class Backbone:
    """A transformers model that predicts masked tokens. Each family is a subclass, which states how it differs."""

    model_types: ClassVar[Collection[str]] = ()  # of the checkpoints that it loads, in lower case
    stock_class: ClassVar[str]  # the class of transformers that loads them
    presets: FamilyPresets
    paper_strength: ClassVar[float] = 0.5  # λ
    process = "masked"
    shift: ClassVar[int] = 0  # position i is predicted by the output at i - shift
    block: int | None = None  # attention is causal between blocks of this size; None: it is bidirectional
    is_seeded: ClassVar[bool] = False  # whether it reads its text causally, which predicts each block's first token
    has_own_loop: ClassVar[bool] = False  # transformers' `generate` runs it, and not our engine
    can_judge: ClassVar[bool] = False  # whether transformers' auto classes, which judges use, load it rightly
    first_position = 0  # the position id of a text's first token

    # Set by the loader.
    digest = ""  # of the checkpoint, as it was when it loaded
    files: object = None  # what its weights were read from
    reload: Callable[[torch.dtype], Any] | None = None  # loads them again, or gives None if the files have changed
    packer: linear.Packer | None = None  # lays weights out for a faster CPU kernel, in `packed`; None: there is none
    plan: Plan | None = None  # the forms of its weights that suit this machine
    is_packed = False  # whether its weights are so laid out. Sequence packing, by `Packing`, is another thing
    graphs: Graphs | None = None  # its recorded passes, if it has fused layers on a CUDA card
    stores_prefixes = False  # prompts' KV caches, on disk. On a CPU, a judge's instructions are most of a short call

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        self.stored = module  # as it was loaded, which may not be in its `dtype`
        self.dtype: torch.dtype = module.dtype
        self.vocabulary = vocabulary
        self.config = module.config.get_text_config()
        self.num_parameters = module.num_parameters()
        self.unmerged: list[Callable[[Any], None]] = []  # each adds an adapter to `stored`, before a weight is read
        self._merging = threading.Lock()
        self._converting = threading.Lock()
        self._lays_out = False  # its int8 weights, which then start later and multiply a few tokens sooner
        self.cache = CachePool()
        self.prefixes = PrefixCache(self.block or 1)
        self.prefix_cache = lru_cache(_PREFILLED_PREFIXES)(self._prefill)
        self.public_prompts: set[tuple[int, ...]] = set()  # they hold no user's words, so their cache may be stored
        self.can_cache = self._can_cache()
        if self.can_cache and self.device.type == "cuda":
            self.cache.page_tokens = self.held_tokens // _GPU_PAGES
        self._hooked(module)

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        """Say whether a checkpoint is of this family. `kind` is its config's `model_type`, in lower case."""
        return kind in cls.model_types

    @classmethod
    def load_tokenizer(cls, name: str, revision: str | None = None) -> Any:
        return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        """Call `from_pretrained` with `options` on a stock class. `config` is the checkpoint's config.json."""
        return getattr(transformers, cls.stock_class).from_pretrained(name, **NO_REMOTE_CODE, **options)

    # Its tokens and its canvas.

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an output."""
        listed = self.stored.generation_config.eos_token_id
        return known_ids(listed, self.vocabulary.tokenizer.eos_token_id, self.vocabulary.end_of_turn.token)

    @cached_property
    def mask_id(self) -> int:
        return getattr(self.config, "mask_token_id", None) or self.vocabulary.tokenizer.mask_token_id

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """Return the tokens that the model needs before and after a text."""
        return [], []

    def output_length(self, prompt: int, config: Config, seed: tuple[int, ...]) -> int:
        """Return how many tokens to write after a prompt of `prompt` tokens."""
        return config.max_new_tokens

    def can_write(self, text: str) -> bool:
        """Say whether an ordinary token with this text may be sampled."""
        return True

    @cached_property
    def token_texts(self) -> list[str]:
        """What each logit's token adds to running text, with its leading space. It is empty where there is none."""
        return (self.vocabulary.texts + [""] * self.width)[: self.width]

    @cached_property
    def allowed_ids(self) -> list[int]:
        """The tokens that may be sampled: no control token but a stop, and no id that has no token."""
        vocabulary = self.vocabulary
        ordinary = {token for token in vocabulary.ids.values() if self.can_write(vocabulary.texts[token])}
        allowed = (ordinary - vocabulary.added - {self.mask_id}) | self.stop_ids
        return sorted(allowed.intersection(range(self.width)))

    @cached_property
    def bans(self) -> Tensor:
        """What to add to the logits [vocab]: 0 at the allowed ids, and -inf at the others."""
        bans = torch.full((self.width,), -torch.inf)
        bans[self.allowed_ids] = 0
        return bans.to(self.device)

    @cached_property
    def control_ids(self) -> Tensor:
        """The tokens that are not text, on the host."""
        return torch.tensor(sorted(self.vocabulary.added), dtype=torch.long)

    # Its architecture and its limits.

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def width(self) -> int:
        """The number of logits, which may exceed the number of tokens."""
        return self.config.vocab_size

    @property
    def window(self) -> int:
        """The context length: the most tokens that one sequence can have."""
        return getattr(self.config, "max_position_embeddings", _UNSTATED_WINDOW) - self.first_position

    @cached_property
    def layers(self) -> torch.nn.ModuleList:
        """The transformer layers, whose outputs are the residual stream. It is empty if they share their weights."""
        return self._layers_of(self.stored)

    def _layers_of(self, model: Any) -> torch.nn.ModuleList:
        trunk = model.base_model
        for module in getattr(trunk, "language_model", trunk).modules():  # and not those of a vision tower
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.config.num_hidden_layers:
                return module
        return torch.nn.ModuleList()

    @cached_property
    def patterns(self) -> list[Pattern]:
        """Each layer's attention pattern."""
        config = self.config
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        return [Pattern(config.sliding_window if kind == "sliding_attention" else None, self.block) for kind in kinds]

    def _can_cache(self) -> bool:
        """Say whether the model lets us compute its attention, which the KV cache and sequence packing need."""
        implementation = self.stored.config._attn_implementation
        return bool(self.stored.is_backend_compatible() and implementation in ("sdpa", hooks.ATTENTION))

    @cached_property
    def step_tokens(self) -> int:
        """How many tokens of one caller a step should compute: enough to be efficient, while others wait for it."""
        free = free_memory(self.device)
        if free is not None:
            return max(1, min(_BATCH_TOKENS, int(_GPU_SHARE * free / (_LOGIT_BYTES * self.width))))
        if self.device.type != "cpu":
            return _BATCH_TOKENS
        return min(_BATCH_TOKENS, max(_CPU_STEP_TOKENS, int(_CPU_STEP_WORK / self.num_parameters)))

    @cached_property
    def held_tokens(self) -> int:
        """How many tokens one caller's sequences may hold at once, which bounds their KV cache."""
        heads = self.config.num_attention_heads
        head_size = getattr(self.config, "head_dim", None) or self.config.hidden_size / heads
        key_heads = getattr(self.config, "num_key_value_heads", None) or heads
        token_bytes = 2 * self.config.num_hidden_layers * key_heads * head_size * self.stored.dtype.itemsize
        free = free_memory(self.device)
        if free is not None:
            return min(_GPU_MOST_HELD, int(_GPU_SHARE * free / token_bytes))
        return min(_BATCH_TOKENS, int(_CPU_CACHE_BYTES / token_bytes)) if self.device.type == "cpu" else _BATCH_TOKENS

    # Its weights, in each precision.

    def prepared(
        self, *, int8: bool | None = None, packed: bool = True, exact: bool = False, small_passes: bool = False
    ) -> Self:
        """Return the form that a task runs, or refuse if it does not fit in memory. Two threads never both convert.

        `int8` is by default as the plan has it. `exact` refuses weights that were quantised only to fit on a GPU.
        From the first task with `small_passes`, of a few tokens, a very large model's int8 is laid out for those.
        """
        int8 = self.needs_int8 if int8 is None else int8
        with self._converting:
            if int8 and (self.needs_int8 or can_pack(self.stored)):
                if self.plan:
                    self.plan.require(self.plan.int8)
                if small_passes and self.num_parameters > VERY_LARGE and not self._lays_out:
                    self._lays_out = True
                    vars(self).pop("int8", None)
                    gc.collect()  # which unmaps the weights of a form that was not laid out
                return self.int8
            if self.plan and (exact or self.plan.device.type == "cpu"):
                self.plan.require(self.plan.exact)
            return self.packed if packed else self

    @property
    def needs_int8(self) -> bool:
        """Whether it runs in our int8 by default, since no other form both fits on this CPU and is fast."""
        return bool(self.plan and self.plan.device.type == "cpu" and self.plan.default != self.plan.exact)

    @cached_property
    def module(self) -> Any:
        """The model in its `dtype`. It is converted only when asked for, since a run in int8 never reads it."""
        self._merge()
        if self.is_packed or self.dtype == self.stored.dtype:
            return self.stored
        if self.plan and self.plan.exact.kind == "widened":
            return self._hooked(widened_copy(self.stored))
        return self._hooked(self._copy_in(self.dtype))

    def _merge(self) -> None:
        with self._merging:
            while self.unmerged:
                self.unmerged[-1](self.stored)
                self.unmerged.pop()

    def _hooked(self, module: Any) -> Any:
        module.config.get_text_config().use_cache = False  # we keep our own
        if self.can_cache:
            module.set_attn_implementation(hooks.ATTENTION)
        hooks.install(module.base_model, self._layers_of(module))
        return module.eval().requires_grad_(False)

    def _copy_in(self, dtype: torch.dtype) -> Any:
        """Return the model in `dtype`, from its files if possible, since what is read of `stored` stays in memory."""
        return (self.reload and self.reload(dtype)) or shallow_copy(self.stored, dtype)

    @property
    def precision(self) -> str:
        """The number format, as a run file records it."""
        quantising = getattr(self.stored.config, "quantization_config", None)
        if quantising is None:
            return str(self.dtype)
        fields = quantising if isinstance(quantising, dict) else vars(quantising)
        if fields.get("quant_method") == "torchao":
            return type(fields["quant_type"]).__name__
        return f"{self.dtype}, as quantised in the checkpoint"

    @property
    def rounding(self) -> Values:
        """The setting int8 as a default, or none. Its family must allow it, no dtype be given, and it be large."""
        return {"int8": True} if self.presets.defaults_to_int8 and self.packer is linear.half and self._is_large else {}

    @property
    def _is_large(self) -> bool:
        return self.num_parameters >= _PACKED_WEIGHTS[0]

    @cached_property
    def packed(self) -> Self:
        """This model with packed weights, where that is faster. Its logits differ only by rounding."""
        packer = self.packer
        if packer and self._is_large and self._lies_on_one_card:
            return self._fused_on_card()
        fits_twice = self.plan.exact.kind == "packed" if self.plan else self.num_parameters <= _PACKED_WEIGHTS[1]
        if packer and self._is_large and fits_twice:
            return self._packed_with(self.module, lambda _: packer)
        return self

    @property
    def _lies_on_one_card(self) -> bool:
        return self.device.type == "cuda" and {weight.device for weight in self.stored.parameters()} == {self.device}

    def _fused_on_card(self) -> Self:
        """Return this model with fused layers and CUDA graphs, if our engine runs it and it is not quantised."""
        is_plain = self.can_cache and not (self.has_own_loop or getattr(self.stored, "is_quantized", False))
        if not (is_plain and self.layers and all(map(can_fuse, self.layers))):
            return self
        fused = self.with_packed(fused_copy(self.module))
        fused.graphs = Graphs()
        return fused

    @cached_property
    def int8(self) -> Self:
        """This model in int8, where that is faster, as on an x86 CPU, or is all that fits. Elsewhere, itself."""
        return self._packed_with(self.stored, self.int8_weights())

    def int8_weights(self) -> linear.Int8Weights:
        """Return what converts its weights to int8, through the disk cache if it is a large checkpoint."""
        key = [self.digest, self.files, str(self.stored.dtype), self.can_cache]
        return linear.Int8Weights(key if self.files and self._is_large else None, self._merge, self._lays_out)

    def _packed_with(self, source: Any, packers: Packers) -> Self:
        if self.is_packed or self.has_own_loop or not (can_pack(source) or self.needs_int8):
            return self
        reopen = partial(self._copy_in, source.dtype) if self._is_large else None
        return self.with_packed(packed_copy(source, packers, fuse=self.can_cache, reopen=reopen))

    def with_packed(self, module: Any) -> Self:
        """Return the backbone of this model's packed `module`."""
        packed = type(self)(module, self.vocabulary)
        packed.is_packed = True
        packed.num_parameters = self.num_parameters
        packed.digest = self.digest
        packed.files = self.files
        packed.dtype = self.dtype
        return packed

    # Its forward pass.

    def expect(self, tokens: Sequence[int]) -> None:
        """Compute a prompt's KV cache now, for the prompts to come that begin much as it does."""
        if self.stores_prefixes and len(tokens) <= self.window:
            self.prefixes.keep(Prefix(tokens, self.prefix_cache(tuple(tokens))))

    def _prefill(self, tokens: tuple[int, ...]) -> Slot:
        """Return the KV cache of a causal model's first tokens. That of a public prompt is kept on disk."""

        def compute() -> Slot:
            slot = Slot(Page(len(tokens) + -len(tokens) % KEY_STEP, size=1))
            self.predict([Query(tokens, [len(tokens) - 1], range(len(tokens)), slot)])
            return slot

        is_public = any(prompt[: len(tokens)] == tokens for prompt in list(self.public_prompts))
        if not (self.stores_prefixes and is_public):
            return compute()
        kernels = [torch.__version__, torch.backends.cpu.get_cpu_capability(), cpu_has("vnni")]
        key = ["prefix", self.digest, self.files, kernels, tokens]
        stored = cached_arrays("derived", key, lambda: {"entries": compute().to_tensor().numpy()})
        return Slot.from_tensor(torch.from_numpy(stored["entries"]))

    def predict(self, queries: Sequence[Query]) -> Tensor:
        """Return the logits [positions, vocab] at each query's `predicted` positions, in order."""
        if self.can_cache:
            with torch.inference_mode():  # it makes every small call cheaper, but its tensors cannot change later
                logits = self._forward(queries)
            return logits.clone()
        by_query: dict[int, Tensor] = {}
        for batch in by_length(range(len(queries)), lambda number: len(queries[number].tokens), _BATCH_TOKENS):
            logits = self._forward([queries[number] for number in batch])
            sizes = [len(queries[number].predicted) for number in batch]
            by_query.update(zip(batch, logits.split(sizes), strict=True))
        return torch.cat([by_query[number] for number in range(len(queries))])

    def _forward(self, queries: Sequence[Query]) -> Tensor:
        """Run the queries, and any second inputs that steering adds, in one pass: end to end, or else padded."""
        queries = [*queries, *(query.companion.query for query in queries if query.companion)]
        packing = None
        if self.can_cache:
            packing = Packing(queries, self.patterns, self.device, batch_invariant=self._is_batch_invariant)
        tokens = upload(padded([query.tokens for query in queries], -1), self.device)
        wanted = [(number, position) for number, query in enumerate(queries) for position in query.predicted]
        sequences, positions = upload(torch.tensor(wanted), self.device).T
        visit = visitor_of(queries, packing)
        return self.logits(tokens.clamp(min=0), tokens >= 0, sequences, positions, packing=packing, visit=visit)

    @property
    def _is_batch_invariant(self) -> bool:
        """Whether attention keeps other sequences from changing a text. A GPU's products vary with the batch anyway."""
        return self.is_packed and self.device.type == "cpu"

    def logits(
        self,
        inputs: Tensor,
        attention: Tensor,
        sequences: Tensor,
        positions: Tensor,
        *,
        packing: Packing | None = None,
        visit: hooks.LayerVisitor | None = None,
    ) -> Tensor:
        """Return float32 logits [wanted, vocab] for the tokens at (sequences[i], positions[i]), and for no others.

        `inputs` holds ids [batch, length] or embeddings [batch, length, hidden]. `attention` [batch, length] is False
        on padding, which lies only at the ends.
        """
        position_ids = (attention.cumsum(dim=1) - 1).clamp(min=0) + self.first_position
        wanted = sequences, (positions - self.shift).clamp(min=0)
        if packing:  # the computed tokens become one sequence
            computed = packing.sequences, packing.positions
            packed_index = torch.zeros_like(position_ids)
            packed_index[computed] = torch.arange(len(packing.positions), device=inputs.device)
            wanted = torch.zeros_like(sequences), packed_index[wanted]
            inputs, attention, position_ids = (tensor[computed][None] for tensor in (inputs, attention, position_ids))
        mask = attention.long()
        if (self.block or 1) > 1 and not (packing or self.is_seeded):  # the stock model knows no blocks
            allowed = Pattern(block=self.block).allows(position_ids[:, :, None], position_ids[:, None])
            mask = (allowed & attention[:, None])[:, None]  # [batch, 1, length, length]
        if self.graphs and packing and not visit and len(packing.positions) <= MOST_TOKENS:
            return self._replayed(self.graphs, inputs, mask, position_ids, hooks.Pass(wanted, packing))
        return self._run(inputs, mask, position_ids, hooks.Pass(wanted, packing, visit))

    def _run(self, inputs: Tensor, mask: Tensor, position_ids: Tensor, current: hooks.Pass) -> Tensor:
        named_inputs = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
        with hooks.passing(current), unplanned_attention(self.device):
            logits = self.module(**named_inputs, attention_mask=mask, position_ids=position_ids).logits
        return (logits[0] if current.selected else logits[current.wanted]).to(inputs.device, torch.float32)

    def _replayed(
        self, graphs: Graphs, inputs: Tensor, mask: Tensor, position_ids: Tensor, current: hooks.Pass
    ) -> Tensor:
        """Run a packed pass, from a CUDA graph if its shapes have been repeating."""
        assert current.packing
        count = len(current.wanted[0])
        current.wanted = tuple(pad(index, (0, -count % LOGITS_STEP)) for index in current.wanted)
        layer: Any = self.layers[0]
        query_heads, key_heads, _ = layer.heads
        queries = torch.empty(0, query_heads, layer.head_size, dtype=self.dtype, device=inputs.device)
        indexes, layout = current.packing.plan_ahead(queries, key_heads)
        forward = partial(self._run, inputs, mask, position_ids, current)
        return graphs.run(forward, [inputs, mask, position_ids, *current.wanted, *indexes], layout)[:count]


def known_ids(*entries: int | list[int] | None) -> frozenset[int]:
    """Gather token ids as configs give them: one, several or none."""
    return frozenset(token for entry in entries for token in ([entry] if isinstance(entry, int) else entry or ()))
