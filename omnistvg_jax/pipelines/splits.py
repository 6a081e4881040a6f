"""A prepared split, as tasks and loaders see it."""

import dataclasses
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.formats import annotations
from omnistvg_jax.pipelines.records import RecordSummary

S = TypeVar("S", bound=RecordSummary)


@dataclasses.dataclass(frozen=True)
class Split(Generic[S]):
    """A summary of each usable record, held in memory, and the stored rows, read on demand."""

    name: str
    source: pathlib.Path  # The user's annotation file, which may not be on this host.
    annotation_path: storage.Path  # Its copy in the prepared folder.
    records: Sequence[dict[str, Any]]
    summaries: list[S]
    skipped: dict[str, str]  # The reason for each unusable record, by its key.
    builder_info: dict[str, Any]  # See `SplitBuilder.builder_info`.
    stored_summaries: list[dict[str, Any]]  # The summaries as JSON, from which `digest` is made.
    video_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)  # If they are known.
    position_base: int = 0  # Whether the labels count words from 0 or from 1.

    def read(self, summary: RecordSummary) -> dict[str, Any]:
        """Returns a record's row. A sentence that has its own row is added as "sentence"."""
        try:
            record = self.records[summary.row]
            if summary.sentence_row is not None:
                return {**record, "sentence": self.records[summary.sentence_row]}
        except RuntimeError as error:  # ArrayRecord raises this for any fault.
            raise UserError(
                f"The prepared data in {self.annotation_path.parent.parent} cannot be read: "
                f"{first_line(error)}. Delete that folder, and it is prepared again."
            ) from error
        return record

    @property
    def keys(self) -> list[str]:
        """The keys of all records that count in the split's scores, including skipped ones."""
        return [summary.key for summary in self.summaries] + list(self.skipped)

    def digest(self) -> str:
        keys = set(self.keys)
        return storage.digest([stored for stored in self.stored_summaries if stored["key"] in keys])

    def fingerprint(self) -> dict[str, str]:
        """Returns digests of the records, labels and videos, which ignore paths and dates."""
        digests, videos = {"records": self.digest()}, [summary.video for summary in self.summaries]
        if (labels := self.annotation_path.parent / annotations.PREPARED_LABELS_FILE).exists():
            digests["labels"] = storage.sha256(labels)[:16]
        if all(video in self.video_digests for video in videos):
            digests["videos"] = storage.digest([self.video_digests[video] for video in videos])
        return digests

    def subset(self, summaries: Iterable[S], **changes: Any) -> "Split[S]":
        return dataclasses.replace(self, summaries=list(summaries), **changes)

    def with_swapped_sentences(self) -> "Split[S]":
        """Gives each record the next different sentence about another video, as a control."""
        swapped, donor, count = [], 0, len(self.summaries)
        for index, summary in enumerate(self.summaries):
            for donor in range(max(donor, index), index + count):  # noqa: B020
                other = self.summaries[donor % count]
                if other.caption != summary.caption and other.video != summary.video:
                    break
            else:
                raise UserError("Swapping sentences needs different ones about different videos.")
            fields = {name: getattr(other, name) for name in ("caption", "sentence_row", "tokens")}
            swapped.append(dataclasses.replace(summary, **fields))
        return self.subset(swapped)
