"""The threads of one load."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from .threads import cast_on_this_thread_only

Task = Callable[[], None]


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
