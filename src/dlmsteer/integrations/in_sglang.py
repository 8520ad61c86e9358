"""A plug-in for SGLang, which steers a diffusion model request by request. SGLang finds `register` by its entry point.

A request asks with `"custom_params": {"steer": "sentiment=positive"}`. Its `logit_bias` is applied too.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import InputError
from dlmsteer.integrations.steerer import NO_TOKEN, Host, HostModel, Steerer, Text, around, host_config, without_noise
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
_MOST_TARGETS = 8
_KEPT_PLANS = 64
_HISTORY = 128  # tokens of a request's output that steering sees

Plan = Callable[[int, torch.device], Steerer]  # a request's steering, which waits for the logits' width and device


def register() -> None:
    """Hook the plug-in into SGLang's admission of requests, and into its denoising."""
    import sglang
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    plugin = Plugin(sglang.__version__, os.environ.get(FILES_VARIABLE, "").split(os.pathsep))
    # SGLang logs a plug-in's failure and serves on, so even in an unknown release we try to turn steered requests away.
    HookRegistry.register(_ADMIT, plugin.admit, HookType.AROUND)
    if plugin.refusal:
        raise InputError(plugin.refusal)
    HookRegistry.register(_DENOISE, _denoise, HookType.AROUND)


class Plugin:
    """Checks each request's `steer`, and attaches to the request what steers it."""

    _vocabulary: Vocabulary  # of the served model, from the first request that asks for steering

    def __init__(self, version: str, files: Sequence[str]) -> None:
        self.refusal = ""
        if ".".join(version.split(".")[:2]) not in KNOWN_RELEASES:
            self.refusal = f"dlmsteer knows SGLang {' and '.join(KNOWN_RELEASES)}, and does not steer in {version}."
        # A client names an attribute, and never a path.
        self._sources = {name: name for name in BUILTINS} | {Path(file).stem: file for file in files if file}
        self._attribute = cache(self._open)
        self._plan = lru_cache(_KEPT_PLANS)(self._make_plan)

    def admit(self, original: Callable[..., str | None], scheduler: Any, request: Any) -> str | None:
        """Return why a request is refused. All that can go wrong must show here: a step that fails stops the server."""
        asked = (request.sampling_params.custom_params or {}).get("steer")
        sglang_refusal = original(scheduler, request)
        if sglang_refusal or asked is None:
            return sglang_refusal
        if self.refusal:
            return self.refusal
        if scheduler.dllm_config is None or scheduler.tokenizer is None:
            return "steer needs a diffusion model and its tokenizer. For a causal model, send dlmsteer's logit_bias."
        specs = [asked] if isinstance(asked, str) else asked
        if not (isinstance(specs, list) and len(specs) <= _MOST_TARGETS and all(isinstance(s, str) for s in specs)):
            return f"steer takes a string such as sentiment=positive, or a list of up to {_MOST_TARGETS}."
        try:
            if not hasattr(self, "_vocabulary"):
                self._vocabulary = Vocabulary(scheduler.tokenizer, "the served model")
            plan = self._plan(tuple(specs))
            plan(scheduler.model_config.vocab_size, torch.device("cpu"))  # a trial, for its errors
        except (InputError, OSError) as error:
            return str(error)
        request.dlmsteer_plan = plan
        return None

    def _open(self, name: str) -> Attribute:
        return Attribute(find_fitted(self._sources[name], lambda: self._vocabulary))

    def _make_plan(self, specs: tuple[str, ...]) -> Plan:
        """Resolve the strings into steering, which is bound once the logits' width and device are known."""
        targets = []
        for spec in [parse_spec(text, paths=False) for text in specs]:
            attribute = self._attribute(choose(spec.name, self._sources, "attribute"))
            targets.append(spec.applied(attribute[spec.label]))
        steering = resolve_steering(targets, self._vocabulary)
        stop_ids = known_ids(self._vocabulary.tokenizer.eos_token_id)

        @cache
        def plan(width: int, device: torch.device) -> Steerer:
            return _HOST.bind(steering, HostModel(None, self._vocabulary, width, device, stop_ids), host_config())

        return plan


def _denoise(original: Callable[..., Any], worker: Any, forward_batch: Any, batch: Any = None) -> Any:
    """Run SGLang's denoising of a batch, with each step steered if any request asks for that."""
    requests = batch.reqs if batch else ()
    if not any(hasattr(request, "dlmsteer_plan") or request.sampling_params.logit_bias for request in requests):
        return original(worker, forward_batch, batch)
    with around(worker.dllm_algorithm, "step", partial(_step, worker.dllm_algorithm, requests)):
        return original(worker, forward_batch, batch)


def _step(
    algorithm: Any, requests: Sequence[Any], original: Callable[..., Any], batch: Any, logits: Tensor, states: Any
) -> Any:
    """Apply each request's logit bias and steering to `logits` in place, and then take the algorithm's step."""
    blocks = batch.input_ids.view(-1, algorithm.block_size)
    by_request = logits.view(*blocks.shape, -1)  # [requests, block, vocab]
    mask_id = algorithm.mask_id if algorithm.mask_id >= 0 else None
    numbers_by_plan = defaultdict(list)
    for number, request in enumerate(requests):
        if biases := request.sampling_params.logit_bias:
            by_request[number, :, list(map(int, biases))] += logits.new_tensor(list(biases.values()))
        if hasattr(request, "dlmsteer_plan"):
            numbers_by_plan[request.dlmsteer_plan].append(number)
    for plan, numbers in numbers_by_plan.items():
        steerer = plan(logits.shape[-1], logits.device)
        unsteered = by_request[numbers]
        clean_blocks = without_noise(blocks[numbers], unsteered, mask_id).cpu()
        by_request[numbers] = steerer(_text([requests[number] for number in numbers], clean_blocks), unsteered)
    return original(batch, logits, states)


def _text(requests: Sequence[Any], blocks: Tensor) -> Text:
    """Put the end of each request's output before its block, which may begin with the end of the prompt."""
    # Where each block starts in its output. That is negative if it starts in the prompt.
    starts = torch.tensor([request.dllm_block_offset - len(request.origin_input_ids) for request in requests])
    history = torch.full((len(requests), _HISTORY), NO_TOKEN)
    for number, count in enumerate(starts.clamp(min=0).tolist()):
        recent = list(requests[number].output_ids[max(0, count - _HISTORY) : count])
        history[number, _HISTORY - len(recent) :] = torch.tensor(recent, dtype=torch.long)
    is_output = starts[:, None] + torch.arange(blocks.shape[1]) >= 0
    return Text(torch.cat([history, blocks], dim=1), torch.cat([history != NO_TOKEN, is_output], dim=1))
