"""Requests that wait at the same time are computed together. None waits for others to come."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Batcher:
    """`compute` takes some requests' inputs, and gives a result for each."""

    def __init__(
        self, compute: Callable[[list[Any]], Sequence[Any]], workers: int, most_rows: int
    ) -> None:
        self._compute, self._most_rows = compute, most_rows
        self._pool, self._taking = ThreadPoolExecutor(workers), threading.Lock()
        self._waiting: deque[tuple[Any, int, Future[Any]]] = deque()

    def submit(self, inputs: Any, rows: int) -> Future[Any]:
        future: Future[Any] = Future()
        self._waiting.append((inputs, rows, future))
        self._pool.submit(self._take)
        return future

    def _take(self) -> None:
        batch, room = list[tuple[Any, Future[Any]]](), self._most_rows
        with self._taking:
            while self._waiting and (not batch or self._waiting[0][1] <= room):
                inputs, rows, future = self._waiting.popleft()
                if future.set_running_or_notify_cancel():
                    batch.append((inputs, future))
                    room -= rows
        if batch:
            self._answer(batch)

    def _answer(self, batch: list[tuple[Any, Future[Any]]]) -> None:
        try:
            results = self._compute([inputs for inputs, _ in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
            for request in batch:  # so that only the request at fault fails
                self._answer([request])
            return
        for (_, future), result in zip(batch, results, strict=True):
            future.set_result(result)
