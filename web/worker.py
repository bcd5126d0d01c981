"""Runs jobs in a child process, so that no scan file can crash or hang the console."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from rangegate.daemon.system.logs import configure_logging
from rangegate.gallery.errors import RefusedError

JOB_TIMEOUT_S = 300  # the first job may have to compile the numba kernels


class WorkerProcess:
    """A child process that starts with the first job, and is replaced if it dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pool: ProcessPoolExecutor | None = None

    def run_job[**Parameters, Result](
        self,
        job: Callable[Parameters, Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        with self._lock:
            spawn_context = multiprocessing.get_context("spawn")
            self._pool = self._pool or ProcessPoolExecutor(
                max_workers=1, mp_context=spawn_context, initializer=_initialize_worker
            )
            try:
                return self._pool.submit(_run_with_timeout, partial(job, *args, **kwargs)).result()
            except BrokenProcessPool:
                self._pool = None
                raise RefusedError(
                    f"the worker process crashed, or exceeded its timeout of {JOB_TIMEOUT_S} s"
                ) from None

    def close(self) -> None:
        for child in multiprocessing.active_children():
            child.kill()


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles it
    configure_logging()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_with_timeout[Result](job: Callable[[], Result]) -> Result:
    signal.alarm(JOB_TIMEOUT_S)  # SIGALRM terminates the process
    try:
        return job()
    finally:
        signal.alarm(0)
