"""One table of several runs, with an interval over seeds and videos for each gain on the first."""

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
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.box_table import escape_formula
from omnistvg_jax.report.run_scores import RunScores, describe_non_finite

_MAIN = "m_vIoU", "mIoU"
# Fields that change no score.
_IDLE = {
    "seed",
    "data.prepared_dir",
    "train.log_every",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.then_evaluate",
    "train.paper_row",
    "parallel.memory_gib",
    *("parallel.mode", "matcher", "model.fused_attention", "inference.videos_per_device"),
    *("train.max_skipped", "data.max_skipped", "defaults_version"),
    *("train.steps", "train.epochs", "train.min_steps"),  # What was trained stands in for these.
    *settings.AUTO_DEFAULTS,
}
_TRAINED = "data", "code", "source", "changes"


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    runs: list[RunScores]  # They differ only in their seeds.
    differs: list[str]  # From the first row, as are the next three.
    intervals: dict[str, tuple[float, float]]
    changes: dict[str, float]  # Of each record's main score.
    has_one_seed: bool  # It or the first row has, so that the gain may be the seed's.

    @property
    def scores(self) -> dict[str, float]:
        names = self.runs[0].scores
        return {name: float(np.mean([run.scores[name] for run in self.runs])) for name in names}


def rows(runs: Sequence[RunScores]) -> list[Row]:
    for pair in itertools.combinations(runs, 2):
        _check(*pair)
    runs = _as_trained(runs)
    groups, keys, names = _by_seed(runs), list(runs[0].records), list(runs[0].scores)
    videos = np.unique([runs[0].videos.get(key, key) for key in keys], return_inverse=True)[1]
    means = [
        np.mean([[list(run.records[key].values()) for key in keys] for run in group], axis=0)
        for group in groups
    ]
    main = names.index(_main(runs[0]))
    found: list[Row] = []
    for group, own in zip(groups, means, strict=True):
        gains, intervals = own - means[0], {}
        seeded = _seeded(groups[0], group) if found else []
        has_one_seed = any(len(side) == 1 for side in seeded)
        for index, name in enumerate(names if found and videos.any() and not has_one_seed else ()):
            by_seed = [[run.scores[name] for run in side] for side in seeded]
            intervals[name] = _interval(gains[:, index], videos, by_seed)
        changes = dict(zip(keys, gains[:, main].tolist(), strict=True))
        differs = _differences(runs[0].fields, group[0].fields)
        found.append(Row(_name(group, runs), group, differs, intervals, changes, has_one_seed))
    return found


def _check(first: RunScores, run: RunScores) -> None:
    both = f"{first.name} and {run.name}"
    if first.scores.keys() != run.scores.keys():
        raise UserError(f"{both} cannot be compared: one has tubes, and the other moments.")
    if odd := first.records.keys() ^ run.records.keys():
        raise UserError(
            f"{both} were scored on different keys: {len(odd)}, the first {min(odd)!r}, are in "
            "only one. Evaluate both on one split."
        )
    known = first.labels and run.labels
    if first.labels != run.labels if known else first.source != run.source:
        raise UserError(
            f"{both} were scored on different labels, from {first.source} and {run.source}. "
            "Evaluate both again, or pass --annotations FILE."
        )


def _as_trained(runs: Sequence[RunScores]) -> list[RunScores]:
    """Adds to the fields how long each really trained, and what all of them know of the rest."""
    known = [name for name in _TRAINED if all(name in run.trained for run in runs if run.fields)]

    def fields(run: RunScores) -> dict[str, Any]:
        steps, own = run.trained["steps"], dict(run.fields)
        planned = run.trained.get("planned", [steps])
        schedule = "" if planned == [steps] else f" of {' then '.join(map(str, planned))}"
        if "data" in known:  # The same data may lie in another folder.
            own.pop("data.source", None)
        return (
            own
            | {f"trained.{name}": run.trained[name] for name in known}
            | {"trained.steps": f"{steps}{schedule}"}
        )

    return [dataclasses.replace(run, fields=fields(run)) if run.fields else run for run in runs]


def _seeded(*sides: list[RunScores]) -> list[list[RunScores]]:
    """Returns the rows whose scores would change with the seed, apart from each other's."""
    first, second = ({run.weights for run in side} for side in sides)
    if first == second and len(first) == 1:  # Files, or one checkpoint that is scored in two ways.
        return []
    return [side for side in sides if side[0].weights]


def _by_seed(runs: Sequence[RunScores]) -> list[list[RunScores]]:
    """Two runs of one seed differ in something else, and stay apart."""
    groups, seen = collections.defaultdict(list), collections.Counter[object]()
    for run in runs:
        fields = repr(sorted((name, x) for name, x in run.fields.items() if name not in _IDLE))
        seen[twin := (fields, run.fields.get("seed"))] += 1
        groups[fields, seen[twin]].append(run)
    return list(groups.values())


def _interval(
    gains: np.ndarray, videos: np.ndarray, by_seed: Sequence[Sequence[float]]
) -> tuple[float, float]:
    """Welch's interval, from the variance over videos and that over each row's seeds.

    Whole videos count, since the sentences of one video succeed and fail together.
    """
    gain, count = gains.mean(), int(videos.max()) + 1
    of_videos = np.square(np.bincount(videos, gains - gain)).sum() / len(gains) ** 2
    parts = [(of_videos * count / (count - 1), count - 1)]
    parts += [(np.var(scores, ddof=1) / len(scores), len(scores) - 1) for scores in by_seed]
    variances, freedoms = np.array(parts).T
    if (total := variances.sum()) < 1e-12:
        return float(gain), float(gain)
    doubt = stats.t.ppf(0.975, total**2 / (variances**2 / freedoms).sum()) * np.sqrt(total)
    return float(gain - doubt), float(gain + doubt)


def _differences(first: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """Of two kinds of model, only the fields that both have can differ."""
    if not (first and own):
        return []
    names = first.keys() | own.keys()
    if any(first.get(name) != own.get(name) for name in ("task", "code.model")):
        names = first.keys() & own.keys() | {"code.model"}
    differing = (name for name in sorted(names - _IDLE) if first.get(name) != own.get(name))
    return [f"{name}={own.get(name, '(none)')}" for name in differing]


def _name(group: list[RunScores], runs: Sequence[RunScores]) -> str:
    """Seeds go by what their names start with, unless another run's does too."""
    common = os.path.commonprefix([run.name for run in group])  # noqa: RUF071
    if len(group) > 1 and common and sum(run.name.startswith(common) for run in runs) == len(group):
        return f"{common}*"
    return ", ".join(run.name for run in group)


def _main(run: RunScores) -> str:
    return next(name for name in _MAIN if name in run.scores)


def table(found: Sequence[Row], style: str) -> str:
    cells = [_cells(row, found[0], apart=style == "csv") for row in found]
    if style == "csv":
        writer = csv.DictWriter(text := io.StringIO(), list(cells[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(cells)
        return text.getvalue().rstrip("\n")
    shown = [name for name in cells[0] if any(row[name] for row in cells)]
    body = [[_escaped(row[name], style) for name in shown] for row in cells]
    kind = {"text": "simple", "markdown": "github", "latex": "latex_booktabs"}[style]
    return tabulate.tabulate(body, shown, kind, disable_numparse=True)


def _cells(row: Row, first: Row, *, apart: bool) -> dict[str, Any]:
    """`apart` gives each number a cell of its own."""
    main, text = _main(row.runs[0]), escape_formula if apart else str
    seeds = [f"{r.fields['seed']}: {r.scores[main]:.1f}" for r in row.runs if "seed" in r.fields]
    cells: dict[str, Any] = {"run": text(row.name)}
    for name, score in row.scores.items():
        gain, interval = score - first.scores[name], row.intervals.get(name)
        if apart:
            numbers = score, None if row is first else gain, *(interval or (None, None))
            for end, x in zip(("", " gain", " low", " high"), numbers, strict=True):
                cells[name + end] = None if x is None else round(x, 4)
        else:
            doubt = ": {:+.1f} to {:+.1f}".format(*interval) if interval else ""
            doubt += ", one seed" * row.has_one_seed
            cells[name] = f"{score:.1f}" + ("" if row is first else f" ({gain:+.1f}{doubt})")
    cells |= {f"{main} by seed": ", ".join(seeds), "differs in": text(", ".join(row.differs))}
    return cells | {"not finite": describe_non_finite(*(run.trained for run in row.runs))}


def _escaped(text: str, style: str) -> str:
    text = " ".join(text.splitlines())
    # An underscore within a word is plain text.
    marks = r"[\\`*|<>\[\]&~$]|\b_|_\b"
    return re.sub(marks, r"\\\g<0>", text) if style == "markdown" else text


def notes(found: Sequence[Row], most: int, style: str) -> str:
    first, others = found[0].runs[0], found[1:]
    count = len({first.videos.get(key, key) for key in first.records})
    lines = ["", f"{len(first.records)} records of {count} videos."]
    if any(row.intervals for row in others):
        lines[-1] += (
            " In brackets: the gain on the first row, and its 95% interval over videos and, where a"
            " row has several, over seeds."
        )
    if any(row.has_one_seed for row in others):
        lines[-1] += " With one seed, a gain cannot be told from chance, and has no interval."
    for row in others:
        ranked = sorted(row.changes.items(), key=lambda item: -abs(item[1]))[:most]
        if listed := [f"{key} {change:+.1f}" for key, change in ranked if change]:
            said = f"{row.name} changed {_main(first)} most in: {', '.join(listed)}."
            lines += ["", _escaped(said, style)]
    return "\n".join(lines)
