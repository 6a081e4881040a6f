"""Reads the scalars that a run logged during training."""

import json
import logging

from omnistvg_jax.core import storage

FILE_NAME = "metrics.jsonl"
_log = logging.getLogger(__name__)


def read_history(workdir: storage.Path) -> list[dict[str, float]]:
    """Returns the rows of the run's log, each of which has a "step"."""
    path = workdir / FILE_NAME
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append({"step": (row := json.loads(line))["step"], **row})
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):  # An unfinished last line is still being written.
                _log.warning("%s, line %d is damaged, and is left out.", path, number)
    return rows
