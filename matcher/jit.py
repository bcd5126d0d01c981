"""Decorators that compile and cache numba kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys

# Enough to vectorise sums. Full fastmath would also assume that nothing is NaN.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}


class _FaultTolerantCache(FunctionCache):
    """Tolerates a truncated cache file and a full disk, on which numba's own cache raises."""

    def load_overload(self, signature: object, context: object) -> object:
        try:
            # numba's own method first imports its whole compiler, which takes a quarter second.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # unpickling corrupt bytes can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(Exception):  # it reads the index first, which may still be corrupt
            super().save_overload(signature, compiled)


def jit_kernel[F: Callable[..., Any]](function: F) -> F:
    return _compile_kernel(function, _FASTMATH_FLAGS)


def jit_finite_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with full fastmath. Its inputs must never be NaN or infinite."""
    return _compile_kernel(function, True)


def can_cache_kernels() -> bool:
    return _open_cache(can_cache_kernels) is not None


def _compile_kernel[F: Callable[..., Any]](function: F, fastmath: bool | set[str]) -> F:
    compiled = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy")(function)
    if cache := _open_cache(function):
        cast(Any, compiled)._cache = cache  # as `cache=True` would
    return cast(F, compiled)


def _open_cache(function: Callable[..., Any]) -> _FaultTolerantCache | None:
    try:
        return _FaultTolerantCache(function)
    except RuntimeError:  # numba found no writable cache directory
        return None
