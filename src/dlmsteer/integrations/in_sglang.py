"""A plug-in for SGLang, which steers a diffusion model request by request. SGLang finds `register` by its entry point.

A request asks with `"custom_params": {"steer": "sentiment=positive"}`. Its `logit_bias` is applied too.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import InputError
from dlmsteer.integrations.steerer import NO_TOKEN, Guest, Host, Steerer, Text, around, host_config, without_noise
from dlmsteer.models.backbone import known_ids
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose
from dlmsteer.options import parse_spec
from dlmsteer.steering.attribute import Attribute, find_fitted, resolve_steering

KNOWN_RELEASES = ("1.0",)
FILES_VARIABLE = "DLMSTEER_ATTRIBUTES"  # the files from `fit` that requests may name, joined as in PATH
# SGLang's own names. An algorithm's `step` would not do as a target: each overrides it, and none sees the requests.
_ADMIT = "sglang.srt.dllm.mixin.scheduler.SchedulerDllmMixin.validate_dllm_request"
_DENOISE = "sglang.srt.managers.tp_worker.TpModelWorker._forward_batch_generation_dllm"
_HOST = Host("SGLang", has_layers=False)
_MOST_TARGETS, _KEPT, _HISTORY = 8, 64, 128

Plan = Callable[[int, torch.device], Steerer | None]  # takes the width and the device of the logits


def register() -> None:
    import sglang
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    plugin = Plugin(sglang.__version__, os.environ.get(FILES_VARIABLE, "").split(os.pathsep))
    # SGLang logs a plug-in's failure and serves on, so even in an unknown release we try to turn steered requests away.
    HookRegistry.register(_ADMIT, plugin.admit, HookType.AROUND)
    if plugin.refusal:
        raise InputError(plugin.refusal)
    HookRegistry.register(_DENOISE, _denoise, HookType.AROUND)


class Plugin:
    def __init__(self, version: str, files: Sequence[str]) -> None:
        self.refusal = ""
        if ".".join(version.split(".")[:2]) not in KNOWN_RELEASES:
            self.refusal = f"dlmsteer knows SGLang {' and '.join(KNOWN_RELEASES)}, and does not steer in {version}."
        # A client names an attribute, and never a path.
        self._sources: Mapping[str, str] = {name: name for name in BUILTINS} | {Path(f).stem: f for f in files if f}
        self._vocabulary: Vocabulary | None = None
        self._attribute, self._plan = cache(self._open), lru_cache(_KEPT)(self._make_plan)

    def admit(self, original: Callable[..., str | None], scheduler: Any, request: Any) -> str | None:
        """Return why a request is refused. All that can go wrong must show here: a step that fails stops the server."""
        asked = (request.sampling_params.custom_params or {}).get("steer")
        if (error := original(scheduler, request)) or asked is None:
            return error
        if self.refusal:
            return self.refusal
        if scheduler.dllm_config is None or scheduler.tokenizer is None:
            return "steer needs a diffusion model and its tokenizer. For a causal model, send dlmsteer's logit_bias."
        specs = [asked] if isinstance(asked, str) else asked
        if not (isinstance(specs, list) and len(specs) <= _MOST_TARGETS and all(isinstance(s, str) for s in specs)):
            return f"steer takes a string such as sentiment=positive, or a list of up to {_MOST_TARGETS}."
        try:
            self._vocabulary = self._vocabulary or Vocabulary(scheduler.tokenizer, "the served model")
            plan = self._plan(tuple(specs))
            plan(scheduler.model_config.vocab_size, torch.device("cpu"))
        except (InputError, OSError) as error:
            return str(error)
        request.dlmsteer_plan = plan
        return None

    def _open(self, name: str) -> Attribute:
        vocabulary = self._vocabulary
        assert vocabulary
        return Attribute(find_fitted(self._sources[name], lambda: vocabulary))

    def _make_plan(self, specs: tuple[str, ...]) -> Plan:
        vocabulary = self._vocabulary
        assert vocabulary
        parsed = [parse_spec(each, paths=False) for each in specs]
        named = [s.applied(self._attribute(choose(s.name, self._sources, "attribute"))[s.label]) for s in parsed]
        steering, stops = resolve_steering(named, vocabulary), known_ids(vocabulary.tokenizer.eos_token_id)

        @cache
        def plan(width: int, device: torch.device) -> Steerer | None:
            return _HOST.bind(steering, Guest(None, vocabulary, width, device, stops), host_config())

        return plan


def _denoise(original: Callable[..., Any], worker: Any, forward_batch: Any, batch: Any = None) -> Any:
    requests = batch.reqs if batch else ()
    if not any(hasattr(each, "dlmsteer_plan") or each.sampling_params.logit_bias for each in requests):
        return original(worker, forward_batch, batch)
    with around(worker.dllm_algorithm, "step", partial(_step, worker.dllm_algorithm, requests)):
        return original(worker, forward_batch, batch)


def _step(
    algorithm: Any, requests: Sequence[Any], original: Callable[..., Any], batch: Any, logits: Tensor, states: Any
) -> Any:
    blocks = batch.input_ids.view(-1, algorithm.block_size)
    by_row = logits.view(*blocks.shape, -1)  # [rows, block, vocab], changed in place
    groups = defaultdict(list)
    for row, request in enumerate(requests):
        if biases := request.sampling_params.logit_bias:
            by_row[row, :, list(map(int, biases))] += logits.new_tensor(list(biases.values()))
        if hasattr(request, "dlmsteer_plan"):
            groups[request.dlmsteer_plan].append(row)
    for plan, rows in groups.items():
        if steerer := plan(logits.shape[-1], logits.device):
            own = by_row[rows]
            block = without_noise(blocks[rows], own, algorithm.mask_id if algorithm.mask_id >= 0 else None)
            by_row[rows] = steerer(_text([requests[row] for row in rows], block.cpu()), own)
    return original(batch, logits, states)


def _text(requests: Sequence[Any], blocks: Tensor) -> Text:
    """Put the end of each request's output before its block, which may begin with the end of the prompt."""
    written = torch.tensor([each.dllm_block_offset - len(each.origin_input_ids) for each in requests])
    earlier = torch.full((len(requests), _HISTORY), NO_TOKEN)
    for row, (request, count) in enumerate(zip(requests, written.clamp(min=0).tolist(), strict=True)):
        recent = list(request.output_ids[max(0, count - _HISTORY) : count])
        earlier[row, _HISTORY - len(recent) :] = torch.tensor(recent, dtype=torch.long)
    is_output = written[:, None] + torch.arange(blocks.shape[1]) >= 0
    return Text(torch.cat([earlier, blocks], dim=1), torch.cat([earlier != NO_TOKEN, is_output], dim=1))
