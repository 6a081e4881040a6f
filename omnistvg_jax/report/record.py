"""Reads and writes `report.json`, which holds what a rebuilt report keeps besides the scores.

It is a file of its own so that equal evaluations have an equal `metrics.json`.
"""

import dataclasses
import datetime

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError

FILE_NAME = "report.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ReportRecord:
    evaluated_at: datetime.datetime | None = None  # Earlier releases did not store it.
    shown: tuple[str, ...] = ()  # The keys that `--show` has asked to embed.

    @classmethod
    def load(cls, folder: storage.Path) -> "ReportRecord":
        if not (path := folder / FILE_NAME).exists():
            return cls()
        stored = storage.read_object(path, FORMAT_VERSION)
        try:
            when, shown = stored["evaluated_at"], tuple(map(str, stored["shown"]))
            return cls(None if when is None else datetime.datetime.fromisoformat(when), shown)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} must hold a time 'evaluated_at' and a list 'shown'. Delete it to rebuild "
                "the report without them."
            ) from error

    def save(self, folder: storage.Path) -> None:
        when = self.evaluated_at.isoformat(timespec="seconds") if self.evaluated_at else None
        content = {"format_version": FORMAT_VERSION, "evaluated_at": when, "shown": self.shown}
        storage.write_atomically(folder / FILE_NAME, storage.to_json(content))
