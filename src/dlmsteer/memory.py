"""How much memory the host has, and bounds on what native libraries keep, so that a long run's memory levels off."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_KEPT_KERNELS = 128  # one pass uses about ten, and one that was dropped is compiled again in under a millisecond
_MALLOPT_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_ARENA_MAX": -8}  # from malloc.h

# For cgroups v2 and v1: where their groups lie, the files of a limit and of what is used, and the prefix of statistics.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the machine's memory and how much of it this process can still take, within any container's limit."""
    import psutil

    memory = psutil.virtual_memory()
    return memory.total, min([memory.available, *_left_in_cgroups(root)])


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the bytes left under the limit of this process's control group, and of each above it."""
    listed = root / "proc/self/cgroup"
    for line in listed.read_text().splitlines() if listed.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        inner = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (inner, *inner.parents)):
            with suppress(OSError, ValueError, KeyError):  # a group may be out of sight, or have the limit "max"
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                reclaimable = int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
                used = int((folder / usage_file).read_text()) - reclaimable
                yield max(0, int((folder / limit_file).read_text()) - used)


def limit_kernel_caches() -> None:
    """Keep few CPU kernels. oneDNN compiles one for each shape, and the number of tokens differs from pass to pass.

    oneDNN keeps 1,024 kernels, and torch as many again for each thread, at about half a megabyte each. Both read their
    variable when the first kernel is made.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KEPT_KERNELS))


def share_one_heap() -> None:
    """Make all threads share one heap. Call this before they start.

    glibc gives them up to eight heaps a core. Any request's thread may run the model, so in time every heap would grow
    to hold the largest pass.
    """
    _tune_malloc("MALLOC_ARENA_MAX", 1)


def reuse_freed_memory() -> None:
    """Keep a step's freed logits for the next step. glibc would hand them back, to be faulted in again."""
    _tune_malloc("MALLOC_MMAP_THRESHOLD_", 2**25)  # bytes, the most that glibc allows
    _tune_malloc("MALLOC_TRIM_THRESHOLD_", 2**28)


def release_free_memory() -> None:
    """Hand back the holes that converted weights, or the caches of finished sequences, have left in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune_malloc(variable: str, value: int) -> None:
    """Set an option of glibc's allocator, unless the user has set its environment variable."""
    if platform.libc_ver()[0] == "glibc" and variable not in os.environ:
        ctypes.CDLL(None).mallopt(_MALLOPT_OPTIONS[variable], value)
