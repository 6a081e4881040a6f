"""Silences the log messages of libraries that would only obscure a command's own."""

import logging
import sys

_default_unraisable_hook = sys.unraisablehook


def silence_libraries() -> None:
    for name in ("absl", "gcsfs"):
        logging.getLogger(name).addFilter(_is_new_error)
    logging.getLogger("asyncio").addFilter(_is_not_abandoned_task)
    sys.unraisablehook = _ignore_abandoned_tasks


def _is_new_error(record: logging.LogRecord) -> bool:
    """TFDS and Orbax warn about ordinary use, and Orbax and gcsfs log errors that they raise."""
    return record.levelno >= logging.ERROR and not record.exc_info


def _is_not_abandoned_task(record: logging.LogRecord) -> bool:
    """Orbax raises its first failed read or write, and abandons the tasks of the others."""
    return not any(text in str(record.msg) for text in ("never retrieved", "Task was destroyed"))


def _ignore_abandoned_tasks(unraisable: "sys.UnraisableHookArgs") -> None:
    """When such a task is collected, it finds its loop closed or takes its end for a failure."""
    error = unraisable.exc_value
    while error and not isinstance(error, GeneratorExit) and str(error) != "Event loop is closed":
        error = error.__cause__
    if not error:
        _default_unraisable_hook(unraisable)
