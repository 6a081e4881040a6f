"""Keeps libraries from printing beside a command's own messages."""

import logging
import sys

_ABANDONED = ("never retrieved", "Task was destroyed")
_report_unraisable = sys.unraisablehook


def hush_libraries() -> None:
    for name in ("absl", "gcsfs"):
        logging.getLogger(name).addFilter(_errors_only)
    # Orbax stops at its first failed read or write, which is reported. The rest would print too.
    logging.getLogger("asyncio").addFilter(_is_awaited)
    sys.unraisablehook = _unless_abandoned


def _errors_only(record: logging.LogRecord) -> bool:
    """TFDS and Orbax warn about ordinary use, such as a data set that is not yet prepared."""
    # Orbax and gcsfs also log the traceback of a failure that they raise.
    return record.levelno >= logging.ERROR and not record.exc_info


def _is_awaited(record: logging.LogRecord) -> bool:
    return not any(text in str(record.msg) for text in _ABANDONED)


def _unless_abandoned(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        _report_unraisable(unraisable)
