"""Reads the scores of a run or of a prediction file, for `compare`. No user code is imported."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

from etils import epy

from omnistvg_jax.core import migrations, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number
from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.metrics import moments, tubes
from omnistvg_jax.pipelines.checks import scoring
from omnistvg_jax.report import history

with epy.lazy_imports():  # This imports JAX, which prediction files do not need.
    from omnistvg_jax.formats import workdir as workdirs

METRICS_VERSION = 1
NON_FINITE_COUNTERS = "skipped_steps", "dropped_videos"
_EVAL_OPTIONS = "weights", "used_labels", "swapped_sentences", "long_videos"


@dataclasses.dataclass(frozen=True)
class RunScores:
    name: str
    scores: dict[str, float]
    records: dict[str, dict[str, float]]  # The same metrics for each record.
    videos: dict[str, str]  # The video of each record.
    labels_file: str
    labels_digest: str | None = None  # Early evaluations did not store one.
    # The rest is empty for a prediction file.
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # Config and eval options.
    trained: dict[str, Any] = dataclasses.field(default_factory=dict)  # From metrics.json.
    checkpoint: tuple[str, int | None] | None = None  # The workdir and the step.

    @property
    def main_metric(self) -> str:
        return "m_vIoU" if "m_vIoU" in self.scores else "mIoU"


def describe_non_finite(*trained: Mapping[str, Any]) -> str:
    """Says how many steps and examples these runs dropped because of NaN or infinite values."""
    steps, videos = (sum(run.get(name, 0) for run in trained) for name in NON_FINITE_COUNTERS)
    counts = {"steps skipped": steps, "examples left out": videos}
    return " and ".join(f"{count} {label}" for label, count in counts.items() if count)


def read(name: str, labels: pathlib.Path | None, protocol: str) -> RunScores:
    """Reads a run's stored scores or, if `labels` is given, scores its predictions again."""
    path = storage.to_path(name)
    if path.is_file():
        if not labels:
            raise UserError(f"{name} is a file: pass --annotations FILE to score it against.")
        return _score_file(name, path, labels, protocol)
    folder = path if (path / "metrics.json").is_file() else path / "eval"
    if not (metrics_file := folder / "metrics.json").is_file():
        raise UserError(f"{name} is not a file and holds no evaluation; `omnistvg eval` makes one.")
    metrics = migrations.upgrade_metrics(storage.read_object(metrics_file, METRICS_VERSION))
    predictions = folder / ("predictions.json" if protocol in metrics else "predictions.jsonl")
    if labels:
        run = _score_file(name, predictions, labels, protocol)
    else:
        with error_context(f"{metrics_file} cannot be compared; run `omnistvg eval` again"):
            scores = _parse_scores(metrics.get(protocol, metrics), has_tubes=protocol in metrics)
            labels_file = field(metrics, "annotations", str)
        run = RunScores(name, *scores, _videos(predictions), labels_file, metrics.get("labels"))

    workdir = storage.absolute(folder).parent
    fields = workdirs.comparable(workdirs.Workdir(workdir).stored_config())
    fields |= {f"inference.{key}": value for key, value in metrics.get("inference", {}).items()}
    fields |= {f"eval.{key}": metrics.get(key) for key in _EVAL_OPTIONS}
    fields |= {"eval.held_out": False} if metrics.get("held_out") is False else {}
    trained = metrics.get("trained") or migrations.training_summary(
        history.read_history(workdir), metrics.get("step", 0)
    )
    checkpoint = str(workdir), metrics.get("step")
    return dataclasses.replace(run, fields=fields, trained=trained, checkpoint=checkpoint)


def _score_file(name: str, path: storage.Path, labels: pathlib.Path, protocol: str) -> RunScores:
    with storage.local_copy(path) as local:
        scores, _ = scoring.score_files(labels, local, protocol)
    if has_tubes := not queries.is_json_lines(path):
        videos = _videos(labels)
    else:
        all_queries = queries.read_queries(labels)
        videos = {key: query.vid for key, query in all_queries.items()}
        scores |= {"queries": moments.by_query(all_queries, queries.read_answers(path))}
    return RunScores(name, *_parse_scores(scores, has_tubes), videos, str(labels))


def _videos(path: storage.Path) -> dict[str, str]:
    if queries.is_json_lines(path):
        return queries.read_videos(path)
    return {key: record.get("video") or key for key, record in annotations.iter_raw_records(path)}


def _parse_scores(
    stored: dict[str, Any], has_tubes: bool
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Returns the mean of each metric, and its value for each record."""

    def values(record: Any) -> list[float]:
        if has_tubes:
            tiou, viou = (number(field(record, name), name) for name in ("tIoU", "vIoU"))
            return [tiou, viou, 100.0 * (viou > 30), 100.0 * (viou > 50)]
        iou, ap = (number(field(record, name), name) for name in ("IoU", "AP"))
        return [*(100.0 * (iou >= threshold) for threshold in (30, 50, 70)), iou, ap]

    names = {name: name for name in tubes.METRICS} if has_tubes else moments.HEADLINE
    means = field(stored, "all") if has_tubes else stored
    records = field(stored, "videos" if has_tubes else "queries", dict)
    return (
        {short: number(field(means, name), name) for short, name in names.items()},
        {key: dict(zip(names, values(record), strict=True)) for key, record in records.items()},
    )
