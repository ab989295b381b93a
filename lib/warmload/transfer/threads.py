"""The threads of one load, each kept from starting torch's own threads."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from queue import SimpleQueue

import torch

Task = Callable[[], None]

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class ThreadPool:
    """A pool whose tasks may submit more. Unlike a ThreadPoolExecutor, it waits for them even after Ctrl+C."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self._all_done = threading.Event()
        self._failure: BaseException | None = None

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def run(self, first: Task, while_waiting: Task, every_seconds: float) -> None:
        """Raises the first failure, once every task has ended."""
        try:
            self.submit(first, threads=1)
            while not self._all_done.wait(every_seconds):
                while_waiting()
        except BaseException as error:
            self._fail(error)
            if self._unfinished:
                self._all_done.wait()
        finally:
            for _ in range(len(self._threads) + 1):  # One more for a thread whose start was interrupted.
                self._tasks.put(None)
            for thread in self._threads:
                thread.join()
        failure, self._failure = self._failure, None
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # A cycle through the traceback would keep the model's tensors alive.

    def submit(self, task: Task, threads: int) -> None:
        """Starts another thread if all are busy and there are fewer than `threads`."""
        with self._lock:
            if len(self._threads) < min(threads, self._unfinished + 1):
                thread = threading.Thread(target=self._work, name="warmload-stream", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._tasks.put(task)
            self._unfinished += 1

    def _work(self) -> None:
        cast_on_this_thread_only()
        while (task := self._tasks.get()) is not None:
            try:
                task()
            except BaseException as error:
                self._fail(error)
            with self._lock:
                self._unfinished -= 1
                if not self._unfinished:
                    self._all_done.set()

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error


def cast_on_this_thread_only() -> None:
    """`torch.set_num_threads` would also change the host's threads, and with them its images."""
    if (set_openmp_threads := _openmp_setter()) is not None:
        torch.get_num_threads()  # torch sets a thread's count on first use, which would undo ours.
        set_openmp_threads(1)


@cache
def _openmp_setter() -> Callable[[int], object] | None:
    on_windows = Path(torch.__file__).parent / "lib" / "libiomp5md.dll"
    try:  # Elsewhere a library's handle also finds the symbols of what it links to.
        return ctypes.CDLL(str(on_windows if sys.platform == "win32" else torch._C.__file__)).omp_set_num_threads
    except (OSError, AttributeError):  # Casts are then slower, and give the same values.
        return None
