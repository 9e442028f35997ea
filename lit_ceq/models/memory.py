"""Keeping large buffers off the page-fault path."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    """Make this process reuse freed memory, as PyTorch does on a GPU.

    By default glibc returns every large buffer to the system, and page faults on fresh ones
    take up to half of a CPU training step. A user who has tuned malloc keeps their settings.
    """
    is_tuned = any(name.startswith("MALLOC_MMAP_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
