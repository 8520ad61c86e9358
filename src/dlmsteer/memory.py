"""Bounds on what native libraries keep, so that a long run's memory levels off. The `soak` benchmark measures it."""

import ctypes
import os
import platform

_KEPT_KERNELS = 128  # one pass uses about ten, and one that was dropped is compiled again in under a millisecond
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_LARGEST_REUSED, _MOST_KEPT = 2**25, 2**28  # bytes. The first is the most that glibc allows


def limit_kernel_caches() -> None:
    """On a CPU, oneDNN compiles a kernel for each shape, and the number of tokens differs from pass to pass.

    oneDNN keeps 1,024 kernels, and torch as many again for each thread, at about half a megabyte each. Both read their
    variable when the first kernel is made.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KEPT_KERNELS))


def share_one_heap() -> None:
    """Call this before threads start. glibc gives them up to eight heaps a core, and each stays near its own peak.

    Any request's thread may run the model, so in time every heap would grow to hold the largest pass.
    """
    _tune_malloc("MALLOC_ARENA_MAX", _M_ARENA_MAX, 1)


def reuse_freed_memory() -> None:
    """A step frees its logits, and the next needs as many. glibc would hand them back, to be faulted in again."""
    _tune_malloc("MALLOC_MMAP_THRESHOLD_", _M_MMAP_THRESHOLD, _LARGEST_REUSED)
    _tune_malloc("MALLOC_TRIM_THRESHOLD_", _M_TRIM_THRESHOLD, _MOST_KEPT)


def release_free_memory() -> None:
    """Hand back the holes that converted weights, or the caches of finished rows, have left in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune_malloc(variable: str, option: int, value: int) -> None:
    """The user's own value of the option's `variable` stands."""
    if platform.libc_ver()[0] == "glibc" and variable not in os.environ:
        ctypes.CDLL(None).mallopt(option, value)
