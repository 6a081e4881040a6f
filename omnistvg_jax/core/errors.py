"""The errors that the command line shows without a traceback."""

import difflib
import signal
from collections.abc import Iterable


class UserError(ValueError):
    """A fault in the user's input. The message names the value, the expectation and the fix."""


class TerminatedError(Exception):
    """A job kept its work and stopped early, because the signal `number` asked it to."""

    def __init__(self, notice: str, number: int = signal.SIGTERM) -> None:
        super().__init__(notice)
        self.number = number


def first_line(error: BaseException) -> str:
    """Returns a library's reason, to be quoted in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def closest_name(name: str, known: Iterable[str], likeness: float = 0.8) -> str | None:
    """Returns the known name that `name` is probably a slip for."""
    by_lower = {other.lower(): other for other in known}
    found = difflib.get_close_matches(name[:100].strip().lower(), by_lower, n=1, cutoff=likeness)
    return by_lower[found[0]] if found else None


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for a mistyped name, with the nearest valid one."""
    names = list(known)
    choices = f" The choices are {', '.join(names)}." if len(names) <= 10 else ""
    meant = closest_name(name, names, 0)
    return UserError(f"There is no {kind} {name!r}; did you mean {meant!r}?{choices}")
