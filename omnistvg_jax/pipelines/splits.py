"""A prepared split, as tasks and loaders see it."""

import dataclasses
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations
from omnistvg_jax.pipelines.records import RecordSummary

S = TypeVar("S", bound=RecordSummary)
_SENTENCE = ("caption", "sentence_row", "tokens")


@dataclasses.dataclass(frozen=True)
class Split(Generic[S]):
    name: str
    source: pathlib.Path  # The user's annotation file, which may not be on this host.
    annotation_path: storage.Path  # Its copy.
    records: Sequence[dict[str, Any]]
    summaries: list[S]
    skipped: dict[str, str]  # The reason for each unusable record, by its key.
    builder_info: dict[str, Any]  # What made the records. Each task reads its own fields.
    stored_summaries: list[dict[str, Any]]  # The summaries as they were written.
    # What tells each video from others, whatever its name. Data of earlier releases may lack it.
    video_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    position_base: int = 0

    def read(self, summary: RecordSummary) -> dict[str, Any]:
        try:
            record = self.records[summary.row]
            if summary.sentence_row is not None:
                return {**record, "sentence": self.records[summary.sentence_row]}
        except RuntimeError as error:  # ArrayRecord's, whatever the fault.
            raise UserError(
                f"The prepared data in {self.annotation_path.parent.parent} cannot be read: "
                f"{str(error).splitlines()[0]}. Delete that folder, and it is prepared again."
            ) from error
        return record

    @property
    def keys(self) -> list[str]:
        """Every record that counts in the split's scores, usable or not."""
        return [summary.key for summary in self.summaries] + list(self.skipped)

    def digest(self) -> str:
        keys = set(self.keys)
        return storage.digest(
            [summary for summary in self.stored_summaries if summary["key"] in keys]
        )

    def fingerprint(self) -> dict[str, str]:
        """Returns digests of what a model would learn from it, wherever and whenever it lies."""
        found, videos = {"records": self.digest()}, [summary.video for summary in self.summaries]
        if (labels := self.annotation_path.parent / annotations.PREPARED_LABELS_FILE).exists():
            found["labels"] = storage.sha256(labels)[:16]
        if all(video in self.video_digests for video in videos):
            found["videos"] = storage.digest([self.video_digests[video] for video in videos])
        return found

    def subset(self, summaries: Iterable[S], **changes: Any) -> "Split[S]":
        return dataclasses.replace(self, summaries=list(summaries), **changes)

    def with_swapped_sentences(self) -> "Split[S]":
        """Gives each record the next sentence that differs and is about another video."""
        swapped, donor, count = [], 0, len(self.summaries)
        for index, summary in enumerate(self.summaries):
            for donor in range(max(donor, index), index + count):  # noqa: B020
                other = self.summaries[donor % count]
                if other.caption != summary.caption and other.video != summary.video:
                    break
            else:
                raise UserError("Swapping sentences needs different ones about different videos.")
            sentence = {name: getattr(other, name) for name in _SENTENCE}
            swapped.append(dataclasses.replace(summary, **sentence))
        return dataclasses.replace(self, summaries=swapped)
