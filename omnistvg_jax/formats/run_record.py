"""`run.json`: what a run was trained on, with which code, and by which commands."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from omnistvg_jax.core import storage
from omnistvg_jax.core.typed import Record

FORMAT_VERSION = 1
NAME = "run.json"


class RunRecord(Record):
    data: Mapping[str, Mapping[str, str]]  # The fingerprint of "train" and of "val".
    # The digests of each video's name and content. A run inherits those of its `init_from`.
    trained: Sequence[Sequence[str]]
    validated: Sequence[Sequence[str]]
    code: Mapping[str, str] | None = None  # The digest of each file in `code/`.
    # For each command that has trained it: its first `step`, the `steps` of its schedule, what
    # `changed` before it, and what it ran. docs/training.md lists the rest.
    starts: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def load(cls, folder: storage.Path) -> Self | None:
        if not (path := folder / NAME).exists():
            return None
        return cls.read(storage.read_object(path, FORMAT_VERSION), f"{path}: run")

    def save(self, folder: storage.Path) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        storage.write_json(folder / NAME, content, indent=1)

    @property
    def changed_at(self) -> int:
        """The step after which its data or its code last changed, or -1."""
        return max((start["step"] for start in self.starts if start["changed"]), default=-1)

    def for_export(self) -> Self:
        """Leaves out the commands, which name folders."""
        private = "command", "commits"
        starts = [{k: v for k, v in start.items() if k not in private} for start in self.starts]
        return dataclasses.replace(self, code=None, starts=starts)

    def summary(self, step: int) -> dict[str, Any]:
        """Returns what tells its weights at that step from those of a run of the same config."""
        starts = [start for start in self.starts if start["step"] < step] or self.starts[:1]
        if not starts:
            return {}
        train, planned = self.data["train"], [start["steps"] for start in starts]
        return {
            "planned": [steps for steps, _ in itertools.groupby(planned)],
            "data": train.get("labels", train["records"]),
            "code": storage.digest(sorted(self.code.values())) if self.code else "",
            "source": starts[-1]["source"],
            "changes": [f"{s['changed']} after step {s['step']}" for s in starts if s["changed"]],
        }
