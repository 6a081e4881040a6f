"""A run's stored evaluation, or a file of predictions, as `compare` needs it. No code is run."""

import dataclasses
import functools
import pathlib
from collections.abc import Mapping
from typing import Any

from etils import epy

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number
from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.metrics import moments, tubes
from omnistvg_jax.pipelines.checks import scoring
from omnistvg_jax.report import history

with epy.lazy_imports():  # It needs JAX, and files of predictions do without.
    from omnistvg_jax.formats import workdir as workdirs

METRICS_VERSION = 1
NON_FINITE_COUNTERS = "skipped_steps", "dropped_videos"
_HOW_SCORED = "weights", "used_labels", "swapped_sentences", "long_videos"


@dataclasses.dataclass(frozen=True)
class RunScores:
    name: str
    scores: dict[str, float]
    records: dict[str, dict[str, float]]  # By key, each record's part in each of the scores.
    videos: dict[str, str]  # By key, the record's video.
    source: str  # The annotation file.
    labels: str | None  # Their digest, which early evaluations lack.
    fields: dict[str, Any]  # Its config, and how it was scored. A file of predictions has none.
    trained: dict[str, Any] = dataclasses.field(default_factory=dict)  # As metrics.json holds it.
    weights: object = None  # The same for two evaluations of one checkpoint.


def describe_non_finite(*trained: Mapping[str, Any]) -> str:
    """Says what those runs' training lost to values that were not finite, if anything."""
    steps, videos = (sum(own.get(name, 0) for own in trained) for name in NON_FINITE_COUNTERS)
    said = [f"{steps} steps skipped"] * bool(steps) + [f"{videos} examples left out"] * bool(videos)
    return " and ".join(said)


def read(name: str, truth: pathlib.Path | None, protocol: str) -> RunScores:
    """With a `truth`, a run's predictions are scored anew."""
    path = storage.to_path(name)
    if path.is_file():
        if not truth:
            raise UserError(f"{name} is a file: pass --annotations FILE to score it against.")
        return _of_file(name, path, truth, protocol, {})
    folder = path if (path / "metrics.json").is_file() else path / "eval"
    if not (stored := folder / "metrics.json").is_file():
        raise UserError(f"{name} is no file and holds no evaluation; `omnistvg eval` makes one.")
    about: dict[str, Any] = {"long_videos": "thin"} | storage.read_object(stored, METRICS_VERSION)
    found = folder / ("predictions.json" if protocol in about else "predictions.jsonl")
    workdir = storage.absolute(folder).parent
    fields = workdirs.comparable(workdirs.Workdir(workdir).stored_config())
    fields |= {f"inference.{name}": x for name, x in about.get("inference", {}).items()}
    fields |= {f"eval.{name}": about.get(name) for name in _HOW_SCORED}
    fields |= {"eval.held_out": False} if about.get("held_out") is False else {}
    run: dict[str, Any] = {"trained": about.get("trained") or _from_the_log(workdir, about)}
    run |= {"weights": (str(workdir), about.get("step"))}
    if truth:
        return dataclasses.replace(_of_file(name, found, truth, protocol, fields), **run)
    with error_context(f"{stored} cannot be compared; run `omnistvg eval` again"):
        scores = _by_record(about.get(protocol, about), protocol in about)
        source = field(about, "annotations", str)
    return RunScores(name, *scores, _videos(found), source, about.get("labels"), fields, **run)


def _from_the_log(workdir: storage.Path, about: dict[str, Any]) -> dict[str, Any]:
    """An evaluation by an earlier release does not say how its weights were trained."""
    rows = history.read_history(workdir)
    was_chosen = any(name.startswith("val/") for row in rows for name in row)
    steps = rows[-1]["step"] if was_chosen else about.get("step", 0)
    skipped = [row.get("skipped_steps", 0) for row in rows if row["step"] <= steps]
    return {"steps": steps, "skipped_steps": max(skipped, default=0)}


def _of_file(
    name: str, guess: storage.Path, truth: pathlib.Path, protocol: str, fields: dict[str, Any]
) -> RunScores:
    with storage.local_copy(guess) as local:
        scores, _ = scoring.score_files(truth, local, protocol)
    if of_tubes := not queries.is_json_lines(guess):
        videos = _videos_of_labels(truth, storage.fingerprint_files([truth]))
    else:
        asked = queries.read_queries(truth)
        videos = {key: query.vid for key, query in asked.items()}
        scores |= {"queries": moments.by_query(asked, queries.read_answers(guess))}
    return RunScores(name, *_by_record(scores, of_tubes), videos, str(truth), None, fields)


@functools.lru_cache(1)
def _videos_of_labels(path: pathlib.Path, stamp: str) -> dict[str, str]:
    """All the runs share them."""
    return _videos(path)


def _videos(path: storage.Path) -> dict[str, str]:
    if queries.is_json_lines(path):
        return queries.read_videos(path)
    return {key: own.get("video") or key for key, own in annotations.iter_raw_records(path)}


def _by_record(
    stored: dict[str, Any], of_tubes: bool
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    def parts(own: Any) -> list[float]:
        names = ("tIoU", "vIoU") if of_tubes else ("IoU", "AP")
        first, second = (number(field(own, name), name) for name in names)
        if of_tubes:
            return [first, second, 100.0 * (second > 30), 100.0 * (second > 50)]
        return [*(100.0 * (first >= least) for least in (30, 50, 70)), first, second]

    names = {name: name for name in tubes.METRICS} if of_tubes else moments.HEADLINE
    means = field(stored, "all") if of_tubes else stored
    records = field(stored, "videos" if of_tubes else "queries", dict)
    return (
        {short: number(field(means, name), name) for short, name in names.items()},
        {key: dict(zip(names, parts(own), strict=True)) for key, own in records.items()},
    )
