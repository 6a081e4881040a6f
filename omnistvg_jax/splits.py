"""A prepared split, as tasks and loaders see it."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError

# What is known of a record without reading it. Every summary has `key`, `row`, `length` and
# `caption`.
Summary = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Split:
    name: str
    source: pathlib.Path  # The user's annotation file, which may not be on this host.
    annotation_path: storage.Path  # Its copy.
    records: Sequence[dict[str, Any]]
    summaries: list[Summary]
    skipped: dict[str, str]  # The reason for each unusable record, by its key.

    def read(self, summary: Summary) -> dict[str, Any]:
        return self.records[summary["row"]]

    @property
    def keys(self) -> list[str]:
        """Every record that counts in the split's scores, usable or not."""
        return [summary["key"] for summary in self.summaries] + list(self.skipped)

    def digest(self) -> str:
        return storage.digest(self.summaries)

    def with_swapped_sentences(self) -> "Split":
        """Gives each video the sentence of the next one that has a different sentence."""
        last = self.summaries[-1]
        other = next((s for s in self.summaries if s["caption"] != last["caption"]), None)
        if other is None:
            raise UserError("Swapping sentences needs at least two different ones in the split.")
        swapped = []
        for summary in reversed(self.summaries):
            if summary["caption"] != last["caption"]:
                other = last
            swapped.append({**summary, "caption": other["caption"]})
            last = summary
        return dataclasses.replace(self, summaries=swapped[::-1])
