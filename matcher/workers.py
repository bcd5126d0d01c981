"""Performance helpers: a two-thread map, and allocator tuning."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from rangegate.common.memory import keep_freed_memory

__all__ = ["keep_freed_memory", "parallel_map"]

_executor = ThreadPoolExecutor(1, "matcher")
_executor_lock = threading.Lock()
# A forked process has no helper thread, and is usually one of a pool that fills the cores.
os.register_at_fork(after_in_child=lambda: _executor_lock.acquire(blocking=False))


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function` to `items` on up to two threads, and return the results in order.

    It is faster only if `function` spends its time in kernels, which release the GIL.
    """
    pending = list(enumerate(items))[::-1]
    if (
        len(pending) < 2
        or len(os.sched_getaffinity(0)) < 2
        or not _executor_lock.acquire(blocking=False)
    ):
        return [function(item) for _, item in reversed(pending)]
    results: list[Any] = [None] * len(pending)

    def drain_queue() -> None:
        while True:
            try:
                index, item = pending.pop()
            except IndexError:
                return
            results[index] = function(item)

    future = _executor.submit(drain_queue)
    try:
        drain_queue()
    finally:
        pending.clear()
        wait([future])
        _executor_lock.release()
    future.result()
    return results
