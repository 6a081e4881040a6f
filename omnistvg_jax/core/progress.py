"""Progress bars for a terminal, for a job's log file, or for an observer such as the web app."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterable
from typing import Any

import tqdm

# Receives the label, the count and the total at each step. It may raise to cancel the work.
Observer = Callable[[str, int, int], None]
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


def bar(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm.tqdm:
    """Returns a tqdm bar. In a log it is redrawn once a minute, or omitted if `leave=False`."""
    if callback := observer.get():
        return _ObservedBar(callback, items, label, options.get("total"))
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        options |= {"mininterval": 60, "maxinterval": 60, "file": _LogStream()}
        if not options.get("leave", True):
            options["disable"] = True
    return tqdm.tqdm(items, label, **options)


def without_bar(items: Iterable[Any], label: str, total: int | None = None) -> Iterable[Any]:
    """Reports the steps to the observer, if there is one, but never draws a bar."""
    return bar(items, label, total=total) if observer.get() else items


class _LogStream:
    """Writes to stderr and ignores a broken pipe, so that a job survives a lost `ssh` session."""

    def write(self, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(text, end="", file=sys.stderr, flush=True)


class _ObservedBar(tqdm.tqdm):
    def __init__(self, callback: Observer, items: Any, label: str, total: int | None) -> None:
        super().__init__(items, label, total, leave=False, mininterval=0, miniters=1)
        self._callback = callback
        self.update(0)

    def update(self, n: float | None = 1) -> None:
        super().update(n)
        self._callback(self.desc, self.n, self.total or 0)

    def display(self, *_: Any, **__: Any) -> None:
        pass
