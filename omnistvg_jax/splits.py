"""A prepared split, as tasks and loaders see it."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

# What is known of a record without reading it. Every summary has `key`, `row` and `length`.
Summary = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Split:
    name: str
    annotation_path: pathlib.Path
    records: Sequence[dict[str, Any]]
    summaries: list[Summary]
    skipped: dict[str, str]  # The reason for each unusable record, by its key.

    def read(self, summary: Summary) -> dict[str, Any]:
        return self.records[summary["row"]]

    @property
    def keys(self) -> list[str]:
        """Every record that counts in the split's scores, usable or not."""
        return [summary["key"] for summary in self.summaries] + list(self.skipped)
