"""Threads that each fetch their own next task, and whose results leave in order.

A pool with futures wakes three threads for each task, and passing the GIL among them takes longer than a frame's copy.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class InOrder(Generic[T, R]):
    """Works through tasks on several threads, and hands the results to `deliver` in order.

    `deliver` gets them `group` at a time, from any thread but never from two at once.
    """

    def __init__(
        self, tasks: Iterable[T], work: Callable[[T], R], deliver: Callable[[list[R] | Exception], None], group: int
    ) -> None:
        self._tasks, self._work, self._deliver, self._group = enumerate(tasks), work, deliver, group
        self._taking, self._delivering = Lock(), Lock()
        self._done: dict[int, R] = {}
        self._delivered = 0

    def run(self, threads: int) -> None:
        """Does all the tasks, and ends with an empty delivery.

        An error is delivered at once, since other threads may be waiting for tasks.
        """
        with ThreadPoolExecutor(threads) as pool:
            for worker in as_completed([pool.submit(self._work_on) for _ in range(threads)]):
                try:
                    worker.result()
                except Exception as error:
                    with self._delivering:
                        self._deliver(error)
                    return
        if self._done:
            self._deliver([self._done[number] for number in sorted(self._done)])
        self._deliver([])

    def _work_on(self) -> None:
        while True:
            with self._taking:
                numbered = next(self._tasks, None)
            if numbered is None:
                return
            self._done[numbered[0]] = self._work(numbered[1])
            # A thread that is delivering looks again afterwards, so no other needs to wait for it.
            while self._is_group_done() and self._delivering.acquire(blocking=False):
                try:
                    if self._is_group_done():
                        results = [self._done.pop(number) for number in self._next_group()]
                        self._delivered += self._group
                        self._deliver(results)
                finally:
                    self._delivering.release()

    def _next_group(self) -> range:
        return range(self._delivered, self._delivered + self._group)

    def _is_group_done(self) -> bool:
        return all(map(self._done.__contains__, self._next_group()))
