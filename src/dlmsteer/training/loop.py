"""The one training loop, on accelerate: it keeps to a budget of epochs or minutes, and resumes after a kill."""

import json
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dlmsteer.digests import digest
from dlmsteer.errors import InputError, first_line, require_extra
from dlmsteer.io.disk import explaining_write_errors, replacing, require_new_folder
from dlmsteer.models.hardware import pick_device, pick_dtype, trainable_attention
from dlmsteer.training.plans import Plan

CHECKPOINT, VERSION = "checkpoint.safetensors", 1
_WARMUP, _DECAY = 0.05, 0.6  # the shares of a run in which the learning rate rises, and falls
_MOMENTUM, _WEIGHT_DECAY = 0.95, 0.02  # Muon's
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5  # a polynomial that pushes each singular value toward 1
_ADAM_RMS = 0.2  # Muon's updates are scaled to AdamW's usual size, so that one learning rate serves both


@dataclass(frozen=True)
class Observer:
    progress: Callable[[float], None] = lambda share: None  # is told the share of the run that is done
    log: Callable[[str], None] = lambda line: None


class Loop:
    """One training run. Under `accelerate launch`, each process takes its share of the batches, and one writes."""

    def __init__(self, plan: Plan, folder: Path, device: str | None, *data: object) -> None:
        """Claim the folder. A checkpoint in it is resumed only if it was made with the same plan and `data`."""
        require_extra("accelerate", "train")
        from accelerate import Accelerator

        self.plan = plan
        self._path = folder / CHECKPOINT
        self._identity = digest(asdict(replace(plan, checkpoint_minutes=0)), *data)
        if not self._path.exists():
            require_new_folder(folder)
        self._first_step, self._minutes_before = self._read_header() if self._path.exists() else (0, 0.0)
        chosen = pick_device(device)
        self._accelerator = Accelerator(cpu=chosen.type == "cpu" and device is not None)
        self.device = self._accelerator.device if self._accelerator.num_processes > 1 else chosen
        self.is_main: bool = self._accelerator.is_main_process
        torch.manual_seed(plan.seed)

    def run(
        self,
        objective: torch.nn.Module,
        lengths: Sequence[int],
        observer: Observer,
        *,
        from_scratch: bool,
        report: Callable[[], str] = lambda: "",
    ) -> None:
        """Minimise `objective(example numbers, share of the run done)`. Examples are batched by their `lengths`.

        `report` adds to each checkpoint's log line.
        """
        plan = self.plan
        objective.to(self.device).requires_grad_().train()
        optimisers = _optimisers(objective, from_scratch)
        if self._first_step:
            self._restore(objective, optimisers)
            observer.log(f"Resuming at step {self._first_step:,}.")
        model = self._accelerator.prepare_model(objective, device_placement=False)
        steps = max(1, round(plan.epochs * self.steps_per_epoch(len(lengths))))
        peak_rate = plan.learning_rate or (6e-3 if from_scratch else 1e-4)
        in_bfloat16 = pick_dtype(None, self.device) == torch.bfloat16
        start = time.monotonic() - 60 * self._minutes_before
        saved_at = self._minutes_before
        losses: list[Tensor] = []  # since the last checkpoint
        for step, batch in islice(enumerate(self._batches(lengths)), self._first_step, None):
            # The learning rate follows the epochs or the clock, whichever is further on, so a timed run still anneals.
            minutes = self._mean_of_processes((time.monotonic() - start) / 60)
            progress = max((step + 0.5) / steps, minutes / (plan.max_minutes or math.inf))
            if progress >= 1:
                break
            if minutes - saved_at >= plan.checkpoint_minutes and losses:
                self._save(objective, optimisers, step, minutes)
                saved_at = minutes
                observer.log(f"Step {step:,}, {minutes:.1f} min: loss {torch.stack(losses).mean():.3f}. {report()}")
                losses.clear()
            torch.manual_seed(hash((plan.seed, step, self._accelerator.process_index)))  # so a resumed run repeats
            with torch.autocast(self.device.type, torch.bfloat16, in_bfloat16), trainable_attention(self.device):
                loss = model(batch, progress)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(objective.parameters(), max_norm=1.0)
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = peak_rate * min(progress / _WARMUP, 1, (1 - progress) / _DECAY)
                optimiser.step()
                optimiser.zero_grad()
            losses.append(loss.detach())
            observer.progress(progress)
        objective.eval().requires_grad_(False)

    def steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.plan.batch_size / self._accelerator.num_processes)

    def finish(self, *parts: Any) -> None:
        """Save the `parts`, such as a model and its tokenizer, and delete the checkpoint and any half-written one."""
        if self.is_main:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with explaining_write_errors(self._path.parent):
                for part in parts:
                    part.save_pretrained(self._path.parent)
            for path in (self._path, *self._path.parent.glob(f".{CHECKPOINT}.*")):
                path.unlink(missing_ok=True)
        self._accelerator.wait_for_everyone()

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Yield this process's batches. They come in random order, each of similar lengths."""
        rng = random.Random(self.plan.seed)
        size = self.plan.batch_size
        for _ in range(math.ceil(self.plan.epochs)):
            ordered = sorted(range(len(lengths)), key=lambda number: lengths[number] * rng.uniform(0.9, 1.1))
            batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
            rng.shuffle(batches)
            for start in range(0, len(batches), self._accelerator.num_processes):
                yield batches[(start + self._accelerator.process_index) % len(batches)]

    def _mean_of_processes(self, value: float) -> float:
        """Average a value over the processes. Each has its own clock, but all must stop at the same step."""
        return float(self._accelerator.reduce(torch.tensor(value, device=self.device), "mean"))

    def _save(self, model: torch.nn.Module, optimisers: Sequence[Any], step: int, minutes: float) -> None:
        """Write the checkpoint: the weights by name, and each optimiser's state as OPTIMISER/PARAMETER/KEY."""
        if not self.is_main:
            return
        tensors = {name: value.detach() for name, value in model.named_parameters()}
        for number, optimiser in enumerate(optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{key}": value for key, value in state.items()}
        header = {"version": VERSION, "identity": self._identity, "step": step, "minutes": minutes}
        with replacing(self._path) as partial:
            save_file(tensors, partial, metadata={"dlmsteer": json.dumps(header)})

    def _read_header(self) -> tuple[int, float]:
        """Return the step and the minutes that the checkpoint has reached, or refuse one of another run."""
        try:
            with safe_open(self._path, "pt") as file:
                header = json.loads(file.metadata()["dlmsteer"])
            made_by = header["version"], header["identity"]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._path} is damaged, or is no checkpoint of `dlmsteer train` ({first_line(error)}). "
                "Move it to start again, or choose another --output."
            ) from None
        if made_by != (VERSION, self._identity):
            raise InputError(
                f"{self._path.parent} holds an unfinished run with other texts or settings. "
                "Repeat that command to resume it, or choose another --output."
            )
        return header["step"], header["minutes"]

    def _restore(self, model: torch.nn.Module, optimisers: Sequence[Any]) -> None:
        """Load the weights and the optimisers' states that `_save` wrote."""
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in optimisers]
        with safe_open(self._path, "pt") as file:
            for name, value in model.named_parameters():
                value.data.copy_(file.get_tensor(name))
            for name in [name for name in list(file.keys()) if "/" in name]:
                number, index, key = name.split("/")
                states[int(number)].setdefault(int(index), {})[key] = file.get_tensor(name)
        for optimiser, state in zip(optimisers, states, strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def _optimisers(model: torch.nn.Module, from_scratch: bool) -> list[torch.optim.Optimizer]:
    """Return Muon for the matrices of a new encoder's layers, where it needs fewer steps, and AdamW for all else."""
    inner: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        is_inner = from_scratch and ".layers." in name and parameter.dim() == 2
        (inner if is_inner else others).append(parameter)
    adam = torch.optim.AdamW(others, weight_decay=0.01, fused=True)
    return [adam, Muon(inner)] if inner else [adam]


class Muon(torch.optim.Optimizer):
    """Momentum, made roughly orthogonal before it is applied to a matrix (Jordan et al. 2024).

    torch's own always computes in bfloat16. A CPU that must emulate it then spends most of the training time there.
    """

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM))  # Nesterov's look-ahead
            matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY)
            matrix.sub_(update, alpha=group["lr"] * _ADAM_RMS * max(matrix.shape) ** 0.5)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring the singular values near 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        square = matrix @ matrix.T
        matrix = linear * matrix + (cubic * square + quintic * square @ square) @ matrix
    return matrix
