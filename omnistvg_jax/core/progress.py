"""Progress bars, which also suit a job's log file."""

import sys
from collections.abc import Iterable
from typing import Any

import tqdm

_SECONDS_BETWEEN_LOGGED = 60


def bar(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm.tqdm:
    """Takes tqdm's options. A log keeps every redraw, so it gets few, and no passing bar at all."""
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        options |= dict.fromkeys(("mininterval", "maxinterval"), _SECONDS_BETWEEN_LOGGED)
        if not options.get("leave", True):
            options["disable"] = True
    return tqdm.tqdm(items, label, **options)
