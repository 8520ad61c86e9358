"""Running a task on Ray Data, with one model in each worker. The rows come back to the driver's journal."""

import json
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from dlmsteer.errors import InputError, first_line, require_extra
from dlmsteer.models.hardware import pick_device
from dlmsteer.tasks.base import Event, Request, Task
from dlmsteer.tasks.runs.journal import from_record, to_record

_CHUNK = 64  # the most requests that a worker takes at once, and so the most work that its death costs
_CONNECTING = threading.Lock()
_SHARING: set[object] = set()  # the runs that use a connection which we made. The last to end closes it


@contextmanager
def connected(address: str | None, workers: int) -> Iterator[None]:
    """Be connected to Ray during the block. A connection that the program made is used, and stays open afterwards."""
    require_extra("ray", "ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
    import ray

    run = object()
    with _CONNECTING:
        if not ray.is_initialized():
            _connect(address, workers)
            _SHARING.add(run)
        elif address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise InputError(
                f"This program is already connected to Ray at {ray.get_runtime_context().gcs_address}. "
                f"Leave out the address to use that, or call ray.shutdown() first to join {address}."
            )
        elif _SHARING:
            _SHARING.add(run)
    try:
        yield
    finally:
        with _CONNECTING:
            if {run} == _SHARING:
                ray.shutdown()
            _SHARING.discard(run)


def _connect(address: str | None, workers: int) -> None:
    """Join the cluster at `address`, or start a Ray that stays on this machine and contacts no other."""
    import ray

    options = {} if address else {"include_dashboard": False, "num_cpus": max(workers, os.cpu_count() or 1)}
    try:
        # Even with the dashboard and statistics off, the dashboard's process would probe cloud metadata addresses.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {first_line(error)}") from None


def _has_gpus(nodes: Sequence[dict[str, Any]]) -> bool:
    """Say whether there are GPUs to hand out. Ray also counts Apple's, which all workers share."""
    has_local_gpu = pick_device(None).type not in ("cpu", "mps")
    with_gpus = [node for node in nodes if node["Resources"].get("GPU")]
    return any(has_local_gpu or node["NodeManagerHostname"] != socket.gethostname() for node in with_gpus)


@dataclass
class Workers:
    """Runs requests as a task does, but on Ray actors, in each of which `make_task` builds the real task."""

    make_task: Callable[[], Task]
    workers: int
    use_gpus: bool

    def __post_init__(self) -> None:
        import ray

        nodes = [node for node in ray.nodes() if node["Alive"]]
        gpus = int(self.use_gpus and _has_gpus(nodes))
        resource = "GPU" if gpus else "CPU"
        available = int(ray.cluster_resources()[resource])
        if self.workers > available:
            raise InputError(f"The cluster has room for {available} workers, one a {resource}. Lower --workers.")
        cores = int(min(node["Resources"].get("CPU", 1) or 1 for node in nodes))
        self._resources = {"num_gpus": gpus, "num_cpus": 1 if gpus else max(1, cores // self.workers)}
        # One worker builds the task first, so that a mistake in the settings shows once. Then it frees its model.
        identify = ray.remote(max_calls=1)(_identify).options(**self._resources)
        try:
            self._identity = ray.get(identify.remote(self.make_task))
        except InputError as error:
            raise getattr(error, "cause", error) from None  # without Ray's wrapper, whose message is a traceback
        self.name: str = self._identity["task"]

    def identity(self) -> dict[str, Any]:
        return self._identity

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Run the requests in chunks. Ray reruns a dead worker's chunk, and gets the same outputs."""
        import ray.data

        pending = list(requests)
        if not pending:
            return
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        size = max(1, min(_CHUNK, len(pending) // (4 * self.workers)))  # four chunks a worker, to even out the load
        chunks = [{"start": start, "stop": start + size} for start in range(0, len(pending), size)]
        results = ray.data.from_items(chunks, override_num_blocks=len(chunks)).flat_map(
            _Worker,
            fn_constructor_args=(self.make_task, pending),
            compute=ray.data.ActorPoolStrategy(size=self.workers),
            **self._resources,
        )
        yield from (Event.of(from_record(json.loads(row["json"]))) for row in results.iter_rows())


def _identify(make_task: Callable[[], Task]) -> dict[str, Any]:
    return make_task().identity()


class _Worker:
    """A Ray actor that holds one model, and runs a chunk of the requests at each call."""

    def __init__(self, make_task: Callable[[], Task], requests: Sequence[Request]) -> None:
        self._task = make_task()
        self._requests = requests

    def __call__(self, chunk: dict[str, int]) -> list[dict[str, str]]:
        events = self._task.run(self._requests[chunk["start"] : chunk["stop"]])
        return [{"json": json.dumps(to_record(event.result))} for event in events if event.result]
