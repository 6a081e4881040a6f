"""Progress bars, which also suit a job's log file, or are told to a page instead."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterable
from typing import Any

import tqdm

_SECONDS_BETWEEN_LOGGED = 60
# Is told each step's label, count and total. What it raises stops the work.
Observer = Callable[[str, int, int], None]
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


def bar(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm.tqdm:
    """Takes tqdm's options. A log keeps every redraw, so it gets few, and no passing bar at all."""
    if tell := observer.get():
        return _Told(tell, items, label, options.get("total"))
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        options |= dict.fromkeys(("mininterval", "maxinterval"), _SECONDS_BETWEEN_LOGGED)
        options["file"] = _Log()
        if not options.get("leave", True):
            options["disable"] = True
    return tqdm.tqdm(items, label, **options)


def without_bar(items: Iterable[Any], label: str, total: int | None = None) -> Iterable[Any]:
    """Marks steps that an observer follows, but that get no bar."""
    return bar(items, label, total=total) if observer.get() else items


class _Log:
    """Lets a job go on when the pipe to its log breaks, as a lost `ssh` connection's does."""

    def write(self, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(text, end="", file=sys.stderr, flush=True)


class _Told(tqdm.tqdm):
    def __init__(self, tell: Observer, items: Any, label: str, total: int | None) -> None:
        super().__init__(items, label, total, leave=False, mininterval=0, miniters=1)
        self._tell = tell
        self.update(0)

    def update(self, n: float | None = 1) -> None:
        super().update(n)
        self._tell(self.desc, self.n, self.total or 0)

    def display(self, *_: Any, **__: Any) -> None:
        pass
