"""Keeps a step's scratch memory mapped between steps."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_MAX_RETAINED_BYTES, _MIN_GROWTH_BYTES = 2**30, 2**25
_max_heap_end = 0


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    """None where there is another allocator, or the environment configures it already."""
    is_configured = any(key.startswith(("MALLOC_", "GLIBC_TUNABLES")) for key in os.environ)
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc" or is_configured:
        return None
    library = ctypes.PyDLL(None)
    library.sbrk.restype, library.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    library.malloc_trim.argtypes = [ctypes.c_size_t]
    return library


def _set_option(option: int, value: int) -> bool:
    """Return whether glibc accepts the value."""
    library = _load_glibc()
    return bool(library and library.mallopt(option, value))


def share_one_arena() -> None:
    """Only glibc's main arena can hold a block of over 64 MB. Threads that have started keep their own."""
    _set_option(_M_ARENA_MAX, 1)


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc reuse large blocks.

    XLA allocates its scratch memory anew at every call. By default glibc maps and unmaps blocks of that
    size, and faulting their pages in again takes up to a quarter of a large step.
    """
    # Larger blocks, such as a user's data set, are unmapped when freed. glibc before 2.35 rejects this threshold.
    if not _set_option(_M_MMAP_THRESHOLD, _MAX_RETAINED_BYTES):
        _set_option(_M_MMAP_MAX, 0)
    _set_option(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)


def release_free_pages() -> None:
    """Once the heap has grown, release the pages of its free blocks.

    An aligned block often does not fit the gap that an equal block has left, so glibc would hold several copies.
    """
    global _max_heap_end
    if (library := _load_glibc()) and (end := library.sbrk(0)) > _max_heap_end + _MIN_GROWTH_BYTES:
        _max_heap_end = end
        library.malloc_trim(_MAX_RETAINED_BYTES)
