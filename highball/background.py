"""A thread that runs jobs in order."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_local = threading.local()


def on_worker() -> bool:
    return getattr(_local, "is_worker", False)


class Worker:
    """Unlike ThreadPoolExecutor's, this thread is a daemon: a job stuck on a peer cannot block the exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        _local.is_worker = True
        while (item := self._jobs.get()) is not None:
            future, job = item
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            del item, future, job  # An idle thread must not keep the last job's tensors alive.


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
