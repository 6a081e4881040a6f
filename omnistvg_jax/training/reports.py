"""The report of a run's evaluation, at its end or again from what it stored."""

import dataclasses
import datetime
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from etils import epath

from omnistvg_jax import tasks
from omnistvg_jax.core import errors, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.report import document, moments, run_scores, tubes
from omnistvg_jax.report.run_scores import METRICS_VERSION
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.tasks.moments import MomentTask
from omnistvg_jax.tasks.published import PublishedTask
from omnistvg_jax.tasks.tubes import TubeTask
from omnistvg_jax.training import logs, provenance

About = Mapping[str, Any]  # What metrics.json says beside the scores.
_ABOUT = "annotations", "split", "step", "weights", "used_labels", "swapped_sentences", "skipped"


def evaluation_folder(workdir: Workdir, swap: bool, published: bool = False) -> storage.Path:
    return workdir.path / ("eval_swapped" if swap else "eval_published" if published else "eval")


def notes(evaluation: Evaluation, about: About) -> list[str]:
    kind = "moving average (EMA) of the weights" if about["weights"] == "ema" else "raw weights"
    count, published = len(evaluation.annotations), about["used_labels"]
    said = [f"{count} {about['split']} records; the {kind} at step {about['step']}."]
    if about["skipped"]:
        fate = "are left out" if published else "score zero"
        said.append(f"{len(about['skipped'])} unusable records {fate}.")
    said += ["As published: the labels chose which tubes to keep."] * published
    said += ["Control: each video was given another video's sentence."] * about["swapped_sentences"]
    said += ["Long videos were thinned, which `ground` does not do."] * (
        about["long_videos"] == "thin" and not published
    )
    return [*said, *_of_shared_videos(about), *_of_training(about)]


def _of_shared_videos(about: About) -> Iterator[str]:
    if about.get("held_out", True) is None:
        yield "The model's training videos are not known, so these may not be held out."
    elif seen := about.get("trained_on"):
        which = f"{len(seen)} records, the first {seen[0]!r}, are of videos that it was trained on"
        yield f"{which}, and are left out." if about["held_out"] else f"Not held out: {which}."


def _of_training(about: About) -> Iterator[str]:
    trained = about.get("trained", {})
    if lost := run_scores.describe_non_finite(trained):
        yield f"Not finite in training: {lost}, in {trained['steps']} steps."
    if (planned := trained.get("planned")) and trained["steps"] < planned[-1]:
        yield f"Training had reached step {trained['steps']} of {planned[-1]}."
    for change in trained.get("changes", ()):
        yield f"During training there was a change in {change}."
    if "source" in trained and trained["source"] != about["source"]:
        yield "The source of omnistvg_jax's models has changed since; run.json names the commit."


def write(
    workdir: Workdir,
    place: storage.Path,
    task: Task,
    split: Split,
    evaluation: Evaluation,
    about: About,
    shown: Collection[str] = (),
) -> storage.Path:
    swap = about["swapped_sentences"]
    given = {s.key: s.caption for s in split.with_swapped_sentences().summaries} if swap else {}
    context = document.ReportContext(about["skipped"], given, shown)
    if isinstance(task, TubeTask):
        videos = split.source.parent / split.builder_info["videos"]
        found = tubes.build_content(evaluation, context, videos, split.position_base)
    else:
        found = moments.build_content(evaluation, context, cast(MomentTask, task).clip_seconds)
    model = re.split(r"[,.]|: ", task.model.NAME)[0]
    when = datetime.datetime.fromtimestamp(epath.Path(place / "metrics.json").stat().mtime)
    said = [f"Evaluated on {when.astimezone():%Y-%m-%d at %H:%M %Z}.", *notes(evaluation, about)]
    title, history = (
        f"{storage.absolute(workdir.path).name}: {model}",
        logs.read_history(workdir.path),
    )
    document.write(page := place / "report.html", title, said, found, about["skipped"], history)
    return page


def rebuild(
    workdir: Workdir,
    overrides: Mapping[str, str],
    place: storage.Path,
    shown: Collection[str],
    trust_code: bool,
) -> storage.Path:
    """Reads the stored predictions and the prepared labels. No weights are loaded."""
    config = workdir.read_config(overrides, trust_code=trust_code)
    if not (path := place / "metrics.json").is_file():
        raise UserError(f"{place} holds no evaluation; `omnistvg eval` makes one.")
    about = {"long_videos": "thin"} | storage.read_object(path, METRICS_VERSION)
    with error_context(str(path)):
        for name in _ABOUT:
            field(about, name)
        for protocol in {"strict", "official"} & about.keys():
            number(field(field(about[protocol], "all"), "m_vIoU"), "m_vIoU")
            field(about[protocol], "videos", dict)
    task = tasks.for_config(config, workdir.read_assets())
    if shown and not isinstance(task, TubeTask):
        raise UserError("RGTR reads features, so its report has no videos to play.")
    task = PublishedTask(task.model) if about["used_labels"] else task
    split, _ = provenance.open_split(workdir, task, about["split"], about["long_videos"])
    if about.get("held_out"):
        seen = set(about["trained_on"])
        split = split.subset(summary for summary in split.summaries if summary.key not in seen)
    predictions = task.read_predictions(place, split)
    for key in shown:
        if key not in predictions:
            raise errors.unknown_name_error("prediction for", key, predictions)
    evaluation = task.score(split, predictions)
    stored = {name: about.get(name, scores) for name, scores in evaluation.scores.items()}
    is_same = abs(_main(evaluation.scores) - _main(stored)) < 0.1  # Stored boxes are rounded.
    if not is_same or predictions.keys() != evaluation.predictions.keys():
        raise UserError(
            f"The predictions in {place} no longer score what they did on {about['annotations']}. "
            "Pass the --config.data fields that `eval` had or, if the labels have changed, "
            "run it again."
        )
    evaluation = dataclasses.replace(evaluation, scores=stored)
    return write(workdir, place, task, split, evaluation, about, shown)


def _main(scores: Mapping[str, Any]) -> float:
    return (
        scores["strict"]["all"]["m_vIoU"] if "strict" in scores else scores.get("MR-full-mIoU", 0)
    )
