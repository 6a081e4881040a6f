"""A prepared split, as tasks and loaders see it."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError

# What is known of a record without reading it. Every summary has `key`, `row`, `video`,
# `length` and `caption`. One whose sentence is stored apart from its video has `sentence_row` too.
Summary = dict[str, Any]
_SENTENCE = ("caption", "sentence_row", "tokens")


@dataclasses.dataclass(frozen=True)
class Split:
    name: str
    source: pathlib.Path  # The user's annotation file, which may not be on this host.
    annotation_path: storage.Path  # Its copy.
    records: Sequence[dict[str, Any]]
    summaries: list[Summary]
    skipped: dict[str, str]  # The reason for each unusable record, by its key.
    about: dict[str, Any] = dataclasses.field(default_factory=dict)  # What made the records.

    def read(self, summary: Summary) -> dict[str, Any]:
        try:
            record = self.records[summary["row"]]
            if "sentence_row" in summary:
                return {**record, "sentence": self.records[summary["sentence_row"]]}
        except RuntimeError as error:  # ArrayRecord's, whatever the fault.
            raise UserError(
                f"The prepared data in {self.annotation_path.parent.parent} cannot be read: "
                f"{str(error).splitlines()[0]}. Delete that folder, and it is prepared again."
            ) from error
        return record

    @property
    def keys(self) -> list[str]:
        """Every record that counts in the split's scores, usable or not."""
        return [summary["key"] for summary in self.summaries] + list(self.skipped)

    def digest(self) -> str:
        return storage.digest(self.summaries)

    def with_swapped_sentences(self) -> "Split":
        """Gives each record the next sentence that differs and is about another video."""
        swapped, donor, count = [], 0, len(self.summaries)
        for index, summary in enumerate(self.summaries):
            for donor in range(max(donor, index), index + count):  # noqa: B020
                other = self.summaries[donor % count]
                if other["caption"] != summary["caption"] and other["video"] != summary["video"]:
                    break
            else:
                raise UserError("Swapping sentences needs different ones about different videos.")
            swapped.append(summary | {name: other[name] for name in _SENTENCE if name in other})
        return dataclasses.replace(self, summaries=swapped)
