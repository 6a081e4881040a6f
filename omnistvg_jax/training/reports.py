"""Writes an evaluation's HTML report, right after the evaluation or later from its files."""

import dataclasses
import datetime
import pathlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from omnistvg_jax import tasks
from omnistvg_jax.core import errors, migrations, outputs, storage, user_code
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.report import curves, document, history, moments, run_scores, tubes
from omnistvg_jax.report.record import ReportRecord
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.tasks.moments import MomentTask
from omnistvg_jax.tasks.published import PublishedTask
from omnistvg_jax.tasks.tubes import TubeTask
from omnistvg_jax.training import provenance

_REQUIRED = "annotations", "split", "step", "weights", "used_labels", "swapped_sentences", "skipped"
_LOG_LINES = 30
_FLAGS_BY_FOLDER = {
    "eval": [],
    "eval_swapped": ["--swap-sentences"],
    "eval_published": ["--as-published"],
}
_PATH_FIELDS = "data.source", "data.features", "data.prepared_dir"


def evaluation_folder(workdir: Workdir, swap: bool, published: bool = False) -> storage.Path:
    return workdir.path / ("eval_swapped" if swap else "eval_published" if published else "eval")


def notes(evaluation: Evaluation, metadata: Mapping[str, Any]) -> Iterator[str]:
    """Yields what a reader of the scores has to know. `metadata` is as in metrics.json."""
    kind = "moving average (EMA) of the weights" if metadata["weights"] == "ema" else "raw weights"
    count, published = len(evaluation.annotations), metadata["used_labels"]
    yield f"{count} {metadata['split']} records; the {kind} at step {metadata['step']}."
    if skipped := len(metadata["skipped"]):
        yield f"{skipped} unusable records {'are left out' if published else 'score zero'}."
    if published:
        yield "As published: the labels chose which tubes to keep."
    elif metadata["long_videos"] == "thin":
        yield "Long videos were subsampled to data.max_frames, which `ground` does not do."
    if metadata["swapped_sentences"]:
        yield "Control: each video was given another video's sentence."
    if metadata.get("held_out", True) is None:
        yield "The model's training videos are not known, so these may not be held out."
    elif seen := metadata.get("trained_on"):
        which = f"{len(seen)} records, the first {seen[0]!r}, are of videos that it was trained on"
        yield f"{which}, and are left out." if metadata["held_out"] else f"Not held out: {which}."
    if metric := metadata.get("metric"):
        yield f"{metric['name']}: {metric['mean']:.4g}, the mean of config.code.metric."
    training = metadata.get("trained", {})
    if lost := run_scores.describe_non_finite(training):
        yield f"Not finite in training: {lost}, in {training['steps']} steps."
    if (planned := training.get("planned")) and training["steps"] < planned[-1]:
        yield f"Training had reached step {training['steps']} of {planned[-1]}."
    for change in training.get("changes", ()):
        yield f"During training there was a change in {change}."
    if "source" in training and training["source"] != metadata["source"]:
        yield "The code of omnistvg_jax's models has changed since training; see run.json's commit."


def write(
    workdir: Workdir,
    folder: storage.Path,
    task: Task,
    split: Split,
    evaluation: Evaluation,
    metadata: Mapping[str, Any],
    record: ReportRecord,
    overrides: Mapping[str, str],
) -> storage.Path:
    """Writes report.html, and the record from which it is rebuilt, and returns the page's path."""
    swapped = split.with_swapped_sentences().summaries if metadata["swapped_sentences"] else ()
    sentences, command = {s.key: s.caption for s in swapped}, _command(folder, task, overrides)
    context = document.ReportContext(metadata["skipped"], sentences, record.shown, command)
    if isinstance(task, TubeTask):
        videos = split.source.parent / split.builder_info["videos"]
        content = tubes.build_content(evaluation, context, videos, split.position_base)
    else:
        content = moments.build_content(evaluation, context, cast(MomentTask, task).clip_seconds)
    title = f"{storage.absolute(workdir.path).name}: {re.split('[,.]|: ', task.model.NAME)[0]}"
    lines = list(notes(evaluation, metadata))
    if record.evaluated_at:
        lines.insert(0, f"Evaluated on {record.evaluated_at.astimezone():%Y-%m-%d at %H:%M %Z}.")
    if record != ReportRecord():
        record.save(folder)
    page, rows = folder / "report.html", history.read_history(workdir.path)
    document.write(page, title, lines, content, metadata["skipped"], rows)
    return page


def _command(folder: storage.Path, task: Task, overrides: Mapping[str, str]) -> list[str]:
    """Returns the words of the command that rebuilds the report in `folder`, if one does."""
    if folder.name not in _FLAGS_BY_FOLDER:  # `reproduce` writes to further folders.
        return []
    words = ["omnistvg", "report", f"--workdir={storage.absolute(folder.parent)}"]
    for name, value in overrides.items():
        if name in _PATH_FIELDS and value and (path := pathlib.Path(value)).exists():
            value = str(path.resolve())  # The command may be run in another folder.
        words.append(f"--config.{name}={value}")
    trust = ["--trust-code"] if user_code.needs_trust(task.config.code) else []
    return [*words, *_FLAGS_BY_FOLDER[folder.name], *trust]


def write_progress(workdir: Workdir) -> storage.Path:
    """Writes the curves of a run that has no evaluation, because it is running or has stopped."""
    workdir.stored_config()  # Raises a clear error if the folder holds no run.
    rows, record = history.read_history(workdir.path), workdir.record()
    planned = f" of {record.starts[-1]['steps']:,}" if record and record.starts else ""
    saved = ", ".join(map(str, Checkpoints(workdir.checkpoints).steps())) or "none"
    lines = [
        f"Training has logged step {rows[-1]['step'] if rows else 0:,}{planned}, as of "
        f"{datetime.datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}. Checkpoints: {saved}.",
        "The run has no evaluation yet; `omnistvg eval` makes one.",
    ]
    if lost := run_scores.describe_non_finite(*rows[-1:]):
        lines.append(f"Not finite in training: {lost}.")
    log_path, page = workdir.path / "train.log", workdir.path / "report.html"
    log = log_path.read_bytes().decode(errors="replace") if log_path.exists() else ""
    values: dict[str, Any] = {"title": storage.absolute(workdir.path).name, "notes": lines}
    values |= {"charts": curves.charts(rows), "log": "\n".join(log.splitlines()[-_LOG_LINES:])}
    outputs.write(page, document.render("progress.html", **values).encode(errors="replace"))
    return page


def rebuild(
    workdir: Workdir,
    overrides: Mapping[str, str],
    folder: storage.Path,
    show: Collection[str],
    trust_code: bool,
) -> storage.Path:
    """Writes the report again from the stored predictions, without loading any weights."""
    if not (path := folder / "metrics.json").is_file():
        if folder == evaluation_folder(workdir, swap=False) and not (show or workdir.is_export()):
            return write_progress(workdir)
        raise UserError(f"{folder} holds no evaluation; `omnistvg eval` makes one.")
    config = workdir.read_config(overrides, trust_code=trust_code)
    stored = migrations.upgrade_metrics(storage.read_object(path, run_scores.METRICS_VERSION))
    with error_context(str(path)):
        for name in _REQUIRED:
            field(stored, name)
        for protocol in {"strict", "official"} & stored.keys():
            number(field(field(stored[protocol], "all"), "m_vIoU"), "m_vIoU")
            field(stored[protocol], "videos", dict)
    record = ReportRecord.load(folder)
    record = dataclasses.replace(record, shown=tuple(sorted({*record.shown, *show})))
    task = tasks.for_config(config, workdir.read_assets())
    if show and not isinstance(task, TubeTask):
        raise UserError("RGTR reads features, so its report has no videos to play.")
    task = PublishedTask(task.model) if stored["used_labels"] else task
    split, _ = provenance.open_split(workdir, task, stored["split"], stored["long_videos"])
    if stored.get("held_out"):
        left_out = set(stored["trained_on"])
        split = split.subset(summary for summary in split.summaries if summary.key not in left_out)
    predictions = task.read_predictions(folder, split)
    if unknown := [key for key in show if key not in predictions]:
        raise errors.unknown_name_error("prediction for", unknown[0], predictions)
    evaluation = task.score(split, predictions)
    scores = {name: stored.get(name, value) for name, value in evaluation.scores.items()}
    difference = abs(_main_score(evaluation.scores) - _main_score(scores))  # Boxes were rounded.
    if not difference < 0.1 or predictions.keys() != evaluation.predictions.keys():
        raise UserError(
            f"The predictions in {folder} no longer score what they did on "
            f"{stored['annotations']}. Pass the --config.data fields that `eval` had or, if the "
            "labels have changed, run it again."
        )
    evaluation = dataclasses.replace(evaluation, scores=scores)
    return write(workdir, folder, task, split, evaluation, stored, record, overrides)


def _main_score(scores: Mapping[str, Any]) -> float:
    if "strict" in scores:
        return scores["strict"]["all"]["m_vIoU"]
    return scores.get("MR-full-mIoU", 0)
