"""The errors that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A fault in the user's input. The message names the value, the expectation and the fix."""


class TerminatedError(Exception):
    """Training saved and stopped early, because SIGTERM asked it to."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for a mistyped name, with the nearest valid one."""
    names = list(known)
    [nearest] = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)
    choices = f" The choices are {', '.join(names)}." if len(names) <= 10 else ""
    return UserError(f"There is no {kind} {name!r}; did you mean {nearest!r}?{choices}")
