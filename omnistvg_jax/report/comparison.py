"""Compares runs with the first one, with confidence intervals over videos and seeds."""

import collections
import csv
import dataclasses
import io
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tabulate
from scipy import stats

from omnistvg_jax import settings
from omnistvg_jax.core import migrations
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.box_table import escape_formula
from omnistvg_jax.report.run_scores import RunScores, describe_non_finite

# Runs that differ only in these config fields are the same experiment.
_IGNORED_FIELDS = {
    *("seed", "defaults_version", "data.prepared_dir", "data.max_skipped", "train.max_skipped"),
    *("train.log_every", "train.checkpoint_every", "train.checkpoint_minutes"),
    *("train.keep_checkpoints", "train.checkpoint_examples", "train.statistics_every"),
    *("train.then_evaluate", "train.paper_row", "parallel.memory_gib", "parallel.mode"),
    *("matcher", "model.fused_attention", "inference.videos_per_device"),
    *("train.steps", "train.epochs", "train.min_steps"),  # "trained.steps" replaces these.
    *settings.AUTO_DEFAULTS,
}
_PROVENANCE_FIELDS = "data", "code", "source", "changes"
_MODEL_FIELDS = {"task", "model_name", "code.model"}


@dataclasses.dataclass(frozen=True)
class SeedGroup:
    """One row of the table: runs that differ only in their seeds, compared with the first row."""

    name: str
    runs: list[RunScores]
    differences: list[str]  # The config fields that differ, as "name=value".
    intervals: dict[str, tuple[float, float]]  # The 95% interval of each metric's gain.
    gain_by_record: dict[str, float]  # In the main metric.
    has_one_seed: bool  # This row or the first has one seed, so a gain may be due to chance.

    @property
    def scores(self) -> dict[str, float]:
        names = self.runs[0].scores
        return {name: float(np.mean([run.scores[name] for run in self.runs])) for name in names}


def compare(runs: Sequence[RunScores]) -> list[SeedGroup]:
    for pair in itertools.combinations(runs, 2):
        _check_comparable(*pair)
    runs = _with_training_fields(runs)
    groups, keys, metrics = _group_seeds(runs), list(runs[0].records), list(runs[0].scores)
    video_ids = _video_ids(runs[0])

    def mean_scores(group: list[RunScores]) -> np.ndarray:  # [records, metrics]
        return np.mean([[list(run.records[key].values()) for key in keys] for run in group], axis=0)

    baseline, rows = groups[0], []
    for group in groups:
        gains = dict(zip(metrics, (mean_scores(group) - mean_scores(baseline)).T, strict=True))
        seed_dependent = [] if group is baseline else _seed_dependent(baseline, group)
        has_one_seed = any(len(side) == 1 for side in seed_dependent)
        intervals = {}
        if group is not baseline and video_ids.any() and not has_one_seed:
            for metric in metrics:
                by_seed = [[run.scores[metric] for run in side] for side in seed_dependent]
                intervals[metric] = _confidence_interval(gains[metric], video_ids, by_seed)
        by_record = dict(zip(keys, gains[runs[0].main_metric].tolist(), strict=True))
        name, differences = _group_name(group, runs), _differences(runs[0].fields, group[0].fields)
        rows.append(SeedGroup(name, group, differences, intervals, by_record, has_one_seed))
    return rows


def score_interval(runs: Sequence[RunScores], metric: str) -> tuple[float, float] | None:
    """Returns the 95% interval of the mean score of one experiment's seeds, if it has one."""
    keys, video_ids = list(runs[0].records), _video_ids(runs[0])
    if metric not in runs[0].scores or not video_ids.any():
        return None
    scores = np.mean([[run.records[key][metric] for key in keys] for run in runs], axis=0)
    by_seed = [[run.scores[metric] for run in runs]] if len(runs) > 1 else []
    low, high = _confidence_interval(scores, video_ids, by_seed)
    return max(low, 0), min(high, 100)


def _video_ids(run: RunScores) -> np.ndarray:
    return np.unique([run.videos.get(key, key) for key in run.records], return_inverse=True)[1]


def _check_comparable(a: RunScores, b: RunScores) -> None:
    both = f"{a.name} and {b.name}"
    if a.scores.keys() != b.scores.keys():
        raise UserError(f"{both} cannot be compared: one has tubes, and the other moments.")
    if unpaired := a.records.keys() ^ b.records.keys():
        raise UserError(
            f"{both} were scored on different keys: {len(unpaired)}, the first {min(unpaired)!r}, "
            "are in only one. Evaluate both on one split."
        )
    have_digests = a.labels_digest and b.labels_digest
    if a.labels_digest != b.labels_digest if have_digests else a.labels_file != b.labels_file:
        raise UserError(
            f"{both} were scored on different labels, from {a.labels_file} and {b.labels_file}. "
            "Evaluate both again, or pass --annotations FILE."
        )


def _with_training_fields(runs: Sequence[RunScores]) -> list[RunScores]:
    """Adds the steps that each run really took, and the provenance that all runs have recorded."""
    recorded = [n for n in _PROVENANCE_FIELDS if all(n in r.trained for r in runs if r.fields)]

    def extended(run: RunScores) -> RunScores:
        steps = run.trained["steps"]
        planned = run.trained.get("planned", [steps])
        schedule = "" if planned == [steps] else f" of {' then '.join(map(str, planned))}"
        fields = migrations.upgrade_compared_fields(run.fields)
        fields |= {f"trained.{name}": run.trained[name] for name in recorded}
        if "data" in recorded:  # The data's digest is compared, so its folder does not matter.
            fields.pop("data.source", None)
        return dataclasses.replace(run, fields=fields | {"trained.steps": f"{steps}{schedule}"})

    return [extended(run) if run.fields else run for run in runs]


def _group_seeds(runs: Sequence[RunScores]) -> list[list[RunScores]]:
    """Groups the runs with equal fields. Two runs with the same seed never share a group."""
    groups, counts = collections.defaultdict(list), collections.Counter[object]()
    for run in runs:
        fields = repr(sorted(item for item in run.fields.items() if item[0] not in _IGNORED_FIELDS))
        counts[experiment := (fields, run.fields.get("seed"))] += 1
        groups[fields, counts[experiment]].append(run)
    return list(groups.values())


def _seed_dependent(*groups: list[RunScores]) -> list[list[RunScores]]:
    """Returns those of the two groups whose training seed adds variance to their difference."""
    first, second = ({run.checkpoint for run in group} for group in groups)
    if first == second and len(first) == 1:  # Files, or one checkpoint that is scored in two ways.
        return []
    return [group for group in groups if group[0].checkpoint]


def _confidence_interval(
    gains: np.ndarray, video_ids: np.ndarray, scores_by_seed: Sequence[Sequence[float]]
) -> tuple[float, float]:
    """Returns Welch's 95% interval, from the variance over videos and over each group's seeds.

    The variance is clustered by video, since the sentences of one video succeed and fail together.
    """
    gain, num_videos = gains.mean(), int(video_ids.max()) + 1
    video_variance = np.square(np.bincount(video_ids, gains - gain)).sum() / len(gains) ** 2
    terms = [(video_variance * num_videos / (num_videos - 1), num_videos - 1)]
    terms += [(np.var(scores, ddof=1) / len(scores), len(scores) - 1) for scores in scores_by_seed]
    variances, dofs = np.array(terms).T
    if (total := variances.sum()) < 1e-12:
        return float(gain), float(gain)
    margin = stats.t.ppf(0.975, total**2 / (variances**2 / dofs).sum()) * np.sqrt(total)
    return float(gain - margin), float(gain + margin)


def _differences(baseline: dict[str, Any], fields: dict[str, Any]) -> list[str]:
    if not (baseline and fields):
        return []
    names = baseline.keys() | fields.keys()
    if any(baseline.get(name) != fields.get(name) for name in _MODEL_FIELDS):
        names = baseline.keys() & fields.keys() | _MODEL_FIELDS  # Only shared fields can differ.
    differing = (n for n in sorted(names - _IGNORED_FIELDS) if baseline.get(n) != fields.get(n))
    return [f"{name}={fields.get(name, '(none)')}" for name in differing]


def _group_name(group: list[RunScores], runs: Sequence[RunScores]) -> str:
    """Names a group by the common prefix of its runs, unless another run has that prefix too."""
    prefix = os.path.commonprefix([run.name for run in group])  # noqa: RUF071
    if len(group) > 1 and prefix and sum(run.name.startswith(prefix) for run in runs) == len(group):
        return f"{prefix}*"
    return ", ".join(run.name for run in group)


def format_table(groups: Sequence[SeedGroup], style: str) -> str:
    rows = [_cells(group, groups[0], for_csv=style == "csv") for group in groups]
    if style == "csv":
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().rstrip("\n")
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    body = [[_escape(row[name], style) for name in columns] for row in rows]
    table_format = {"text": "simple", "markdown": "github", "latex": "latex_booktabs"}[style]
    return tabulate.tabulate(body, columns, table_format, disable_numparse=True)


def _cells(group: SeedGroup, baseline: SeedGroup, *, for_csv: bool) -> dict[str, Any]:
    escape = escape_formula if for_csv else str
    cells: dict[str, Any] = {"run": escape(group.name)}
    for name, score in group.scores.items():
        gain, interval = score - baseline.scores[name], group.intervals.get(name)
        if for_csv:  # Each number gets a column of its own.
            numbers = score, None if group is baseline else gain, *(interval or (None, None))
            for suffix, number in zip(("", " gain", " low", " high"), numbers, strict=True):
                cells[name + suffix] = None if number is None else round(number, 4)
        else:
            note = ": {:+.1f} to {:+.1f}".format(*interval) if interval else ""
            note += ", one seed" if group.has_one_seed else ""
            cells[name] = f"{score:.1f}" + ("" if group is baseline else f" ({gain:+.1f}{note})")
    main = group.runs[0].main_metric
    seeds = [f"{r.fields['seed']}: {r.scores[main]:.1f}" for r in group.runs if "seed" in r.fields]
    cells[f"{main} by seed"] = ", ".join(seeds)
    cells["differs in"] = escape(", ".join(group.differences))
    return cells | {"not finite": describe_non_finite(*(run.trained for run in group.runs))}


def _escape(text: str, style: str) -> str:
    text = " ".join(text.splitlines())
    special = r"[\\`*|<>\[\]&~$]|\b_|_\b"  # In Markdown, an underscore within a word is plain text.
    return re.sub(special, r"\\\g<0>", text) if style == "markdown" else text


def format_notes(groups: Sequence[SeedGroup], num_changed: int, style: str) -> str:
    """Explains the table, and lists the records whose scores changed most."""
    first, others = groups[0].runs[0], groups[1:]
    num_videos = len({first.videos.get(key, key) for key in first.records})
    text = f"\n{len(first.records)} records of {num_videos} videos."
    if any(group.intervals for group in others):
        text += (
            " In brackets: the gain over the first row, and its 95% confidence interval over videos"
            " and, where a row has several seeds, over seeds."
        )
    if any(group.has_one_seed for group in others):
        text += " With one seed, a gain cannot be told from chance, and has no interval."
    for group in others:
        largest = sorted(group.gain_by_record.items(), key=lambda item: -abs(item[1]))[:num_changed]
        if listed := ", ".join(f"{key} {gain:+.1f}" for key, gain in largest if gain):
            note = f"{group.name} changed {first.main_metric} most in: {listed}."
            text += f"\n\n{_escape(note, style)}"
    return text
