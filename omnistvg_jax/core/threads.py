"""Overlaps work on the host with the work of the devices."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 16


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but runs `function` in threads, a few items ahead of the caller.

    The items are still produced in the caller's thread, so its progress bars and Ctrl-C work.
    """
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    running = collections.deque[concurrent.futures.Future[Result]]()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
