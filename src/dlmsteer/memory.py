"""Bounds on what native libraries keep, so that a long run's memory levels off. The `soak` benchmark measures it."""

import ctypes
import os
import platform

_KEPT_KERNELS = 128  # one pass uses about ten, and one that was dropped is compiled again in under a millisecond
_MALLOPT_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_ARENA_MAX": -8}  # from malloc.h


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
