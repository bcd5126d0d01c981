"""Tunes glibc's allocator for work that allocates the same scratch arrays again and again."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each decision's scratch memory, which the next would fault in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        mallopt(_M_ARENA_MAX, 1)  # otherwise each thread's arena retains that much


def release_freed_memory() -> None:
    """Return to the system the scratch memory of one-off work, such as building a network."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
