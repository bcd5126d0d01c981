"""Runs a function over a range of indices in worker processes."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import forkserver
from typing import Any

import cloudpickle
import structlog
from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

from rangegate.common.memory import keep_freed_memory

_MAX_CHUNK_COUNT = 200

_worker_function: Callable[[int], Any]


def start_fork_server(preloaded_modules: list[str]) -> None:
    """Start the process that workers are forked from, unless it is running, and return at once.

    The caller itself is not forked, because its threads may hold locks.
    """
    forkserver.set_forkserver_preload(preloaded_modules)
    forkserver.ensure_running()


def map_in_processes[T](function: Callable[[int], T], count: int, description: str) -> list[T]:
    """Return `function(index)` for each index below `count`, from one process per core.

    `function` may be a closure. It is pickled once per worker, with everything that it refers to.
    `description` labels the progress bar. Raises ChildProcessError if a worker dies.
    """
    start_fork_server([name for name in sys.modules if name.startswith("rangegate.")])
    context = multiprocessing.get_context("forkserver")
    pickled_state = cloudpickle.dumps((function, structlog.get_config()))
    console = Console(stderr=True)
    pool = ProcessPoolExecutor(None, context, _initialize_worker, (pickled_state,))
    try:
        chunk_size = max(1, count // _MAX_CHUNK_COUNT)
        results = pool.map(_call_worker_function, range(count), chunksize=chunk_size)
        is_hidden = not console.is_terminal
        return list(track(results, description, count, console=console, disable=is_hidden))
    except BrokenProcessPool as error:
        raise ChildProcessError(
            f"a worker process died during '{description}'; it may have run out of memory"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(pickled_state: bytes) -> None:
    global _worker_function
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    keep_freed_memory()
    _worker_function, log_config = cloudpickle.loads(pickled_state)
    structlog.configure(**log_config)
    threadpool_limits(1)  # the pool already fills the cores


def _exit_with_parent() -> None:
    """End this worker if its parent is killed. It would otherwise wait for work forever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call_worker_function(index: int) -> Any:
    return _worker_function(index)
