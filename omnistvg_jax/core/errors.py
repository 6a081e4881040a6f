"""The errors that the command line shows without a traceback."""

import difflib
import signal
from collections.abc import Iterable


class UserError(ValueError):
    """The user's input is invalid. The message names the value, the expectation and the fix."""


class TerminatedError(Exception):
    """A job saved its work and stopped early, because it received the signal `number`."""

    def __init__(self, notice: str, number: int = signal.SIGTERM) -> None:
        super().__init__(notice)
        self.number = number


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, to be quoted in one of our messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def closest_name(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """Returns the known name of which `name` is probably a misspelling."""
    by_lower = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name[:100].strip().lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for a mistyped name, with the nearest valid one."""
    names = list(known)
    choices = f" The choices are {', '.join(names)}." if len(names) <= 10 else ""
    closest = closest_name(name, names, 0)
    return UserError(f"There is no {kind} {name!r}; did you mean {closest!r}?{choices}")
