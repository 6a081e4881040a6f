"""Fits the weights to sentences that each pick out one object."""

import collections
import dataclasses
import json
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import log_softmax, logsumexp

from omnistvg_jax.core import limits, outputs, progress
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.language import parser, words
from omnistvg_jax.language.parser import Mention
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.zero_shot import choosing, evidence, search, weights
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.models.zero_shot.evidence import Evidence
from omnistvg_jax.models.zero_shot.search import Search
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops import boxes
from omnistvg_jax.ops.tracking import Track

# Where a weight stays if the sentences say nothing of it. Photographs show no motion or coverage.
PRIORS = {"motion": 2.0, "coverage": 2.0, "ordinal": 1.5, "relation": 1.5, "rank": 0.5}
_PULL = 1.0  # Towards the priors, or to 0.
_WRONG_NAMES = 64  # The likeliest of so many is a look-alike, as a sheep is of a goat.
_SUBJECT = DecodeOptions(subject=True)


class Case(NamedTuple):
    evidence: Evidence
    right: np.ndarray  # Which candidates are.


def fit(cases: Sequence[Case], wanted: Iterable[str]) -> weights.Table:
    """A conditional logit, in which "none" competes with the candidates."""
    named = {*wanted, *(name for case in cases for name in case.evidence)} - {"none"}
    names, most = [*sorted(named), "none"], max(len(case.right) for case in cases) + 1
    values = np.zeros((len(cases), most, len(names)))
    real, right = np.zeros((2, len(cases), most), bool)
    for row, case in enumerate(cases):
        count = len(case.right)
        for name, own in case.evidence.items():
            values[row, :count, names.index(name)] = own
        real[row, : count + 1], values[row, count, -1] = True, 1
        right[row, : count + 1] = *case.right, not case.right.any()
    priors = np.array([PRIORS.get(name, 0.0) for name in names])

    def cost(table: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(np.where(real, values @ table, -np.inf), 1)
        hit = logsumexp(hits := np.where(right, logs, -np.inf), 1)
        slopes = np.exp(logs) - np.exp(hits - hit[:, None])
        pull = _PULL * (table - priors) * (np.arange(len(names)) < len(names) - 1)
        return pull @ pull / (2 * _PULL) - hit.sum(), np.einsum("nc,ncf->f", slopes, values) + pull

    table = optimize.minimize(cost, priors, jac=True, method="BFGS").x
    return dict(zip(names, table.round(3).tolist(), strict=True))


def refit(
    engine: ZeroShot, records: Mapping[str, Annotation], videos: pathlib.Path, output: pathlib.Path
) -> int:
    """Writes the table, and returns the number of sentences that it comes from."""
    cases = gather(engine, records, videos)
    tables = {kind: fit(own, weights.tables()[kind].keys()) for kind, own in cases.items()}
    about = {"format_version": weights.FORMAT_VERSION, "models": engine.sources}
    content = about | {"sentences": len(cases["choice"]), "weights": tables}
    outputs.write(output, json.dumps(content, indent=1).encode() + b"\n")
    return len(cases["choice"])


def gather(
    engine: ZeroShot, records: Mapping[str, Annotation], videos: pathlib.Path
) -> dict[str, list[Case]]:
    """Returns each table's cases. The table in use says which candidates are cropped."""
    by_video = collections.defaultdict(list)
    for key, record in records.items():
        if len(record.tubes) != 1 or record.segment:
            raise UserError(f"The record {key!r} must have one object, and no segment.")
        engine.check_sentence(record.caption, _SUBJECT)
        by_video[record.video or key].append(record)
    strangers, cases = _Strangers(by_video), collections.defaultdict(list)
    for name, own in progress.bar(by_video.items(), "Gathering", unit="video"):
        footage = engine.encode_video(Video.open(videos / name), limits.FRAMES)
        for record in own:
            inquiry, whole = engine.inquire(footage, record.caption, _SUBJECT), footage.whole
            wide, beside = inquiry.searches[0], inquiry.landmark(0, whole)
            tracks = wide.tracks(whole)
            listed, found = choosing.shortlist(wide, tracks, whole, beside)
            cheap = evidence.of_tracks(wide, tracks, whole, beside)
            cases["shortlist"].append(Case(cheap, _right(footage, tracks, record)))
            cases["choice"].append(Case(found, _right(footage, listed, record)))
            cases["presence"] += strangers.cases(wide)
    if not cases["presence"]:
        raise UserError("The sentences must name several kinds of object.")
    return cases


def _right(footage: VideoFeatures, tracks: Sequence[Track], record: Annotation) -> np.ndarray:
    """A track is right if its mean IoU, over the samples of either, is at least a half."""
    [tube], size = record.tubes, np.tile([record.width, record.height], 2)
    truth = {
        sample: tube.boxes_xyxy[frame - tube.start] / size
        for sample, frame in enumerate(footage.frame_ids.tolist())
        if tube.start <= frame < tube.end
    }

    def overlap(track: Track) -> float:
        found = zip(track.samples, boxes.to_xyxy(np.array(track.boxes_cxcywh)), strict=True)
        total = sum(boxes.iou(box.clip(0, 1), truth[n]) for n, box in found if n in truth)
        return total / len({*track.samples, *truth})

    return np.array([overlap(track) >= 0.5 for track in tracks])


class _Strangers:
    """Finds wrong names for a box: other sentences' nouns, unless people use them for one thing."""

    def __init__(self, by_video: Mapping[str, list[Annotation]]) -> None:
        self._mentions, self._rng = [], np.random.default_rng(0)
        names = collections.defaultdict(set)
        for video, records in by_video.items():
            for record in records:
                mention = parser.parse_sentence(record.caption, subject=True).mentions[0]
                self._mentions += [mention] * _is_named(mention)
                names[video, record.tubes[0].boxes_xyxy.tobytes()].add(mention.noun)
        self._alike: dict[str, set[str]] = collections.defaultdict(set)
        for nouns in names.values():
            for noun in nouns:
                self._alike[noun] |= nouns - {""}

    def cases(self, wide: Search) -> list[Case]:
        """Returns its best box under its own name, and under the likeliest of many wrong ones."""
        if not _is_named(wide.mention):
            return []
        alike = {noun for near in self._alike[wide.mention.noun] for noun in self._alike[near]}
        others = [mention for mention in self._mentions if mention.noun not in alike]
        if not others:
            return []
        [own] = search.compete(wide.footage, wide.detector, [wide.mention])
        track, drawn = own.glimpses(), self._rng.choice(len(others), _WRONG_NAMES)
        logits = own.detected(track, [search.PROMPT + others[index].query for index in drawn])
        rival = dataclasses.replace(own, mention=others[drawn[logits.argmax()]])
        return [
            Case(choosing.signs(own, track), np.array([True])),
            Case(choosing.signs(rival, track), np.array([False])),
        ]


def _is_named(mention: Mention) -> bool:
    return bool(mention.noun) and mention.noun not in words.CLOTHES | words.COLOURS
