"""CUDA graphs: a forward pass whose shapes repeat is recorded once, and from then on launched in one call.

For a few dozen tokens, Python takes longer to launch a pass's 800 kernels than the card takes to run them.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MOST_TOKENS = 512  # in a pass that is worth recording. With more, the card is the slower
LOGITS_STEP = 32  # the positions to predict are padded to a multiple, so that one graph serves a block as it is filled
_REPEATS, _LATEST = 3, 16  # shapes are recorded once so many of the latest passes had them. That costs about two passes
_KEPT_GRAPHS = 8


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: Sequence[Tensor]  # that a replay reads
    output: Tensor  # and that it writes


class Graphs:
    """The latest recordings of one model's forward pass."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._latest_keys = deque[Hashable](maxlen=_LATEST)
        self._lock = threading.Lock()  # replays share their tensors

    def run(self, forward: Callable[[], Tensor], inputs: Sequence[Tensor], layout: Hashable) -> Tensor:
        """Return `forward()`. Calls with one `layout` must differ only in the values of their `inputs`."""
        key = layout, tuple(tensor.shape for tensor in inputs)
        with self._lock:
            repeats = self._latest_keys.count(key)
            self._latest_keys.append(key)
            recording = self._recordings.pop(key, None)
            if recording is None and repeats < _REPEATS:
                return forward()
            recording = recording or _record(forward, inputs)
            self._recordings = dict([*self._recordings.items(), (key, recording)][-_KEPT_GRAPHS:])
            for recorded, tensor in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(tensor)
            recording.replay()
            return recording.output.clone()


def _record(forward: Callable[[], Tensor], inputs: Sequence[Tensor]) -> _Recording:
    """Record the kernels that `forward` launches, and run none. Other threads may use the card meanwhile."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(inputs[0].device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        output = forward()
    return _Recording(graph.replay, inputs, output)
