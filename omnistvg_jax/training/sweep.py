"""Trains over every combination of some choices, and over seeds."""

import itertools
import logging
import urllib.parse

from ml_collections import ConfigDict

from omnistvg_jax import settings, tasks
from omnistvg_jax.core import hosts, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.models import registry
from omnistvg_jax.pipelines import sources
from omnistvg_jax.report import sweep
from omnistvg_jax.training import logs
from omnistvg_jax.training.evaluation import EvaluationJob
from omnistvg_jax.training.run import TrainOptions, train

_log = logging.getLogger(__name__)
_MOST_RUNS = 1000
Choice = tuple[str, dict[str, str]]  # A name, and the fields that it sets.
Configs = dict[tuple[str, int], ConfigDict]


def run(
    configs: Configs, folder: storage.Path, points: int, wandb: str | None
) -> list[sweep.SweepRun]:
    runs = []
    for number, ((case, seed), config) in enumerate(configs.items(), 1):
        _log.info("Run %d of %d: %s, seed %d", number, len(configs), case, seed)
        workdir = Workdir(folder / urllib.parse.quote(case, safe="=,") / f"seed={seed}")
        runs.append(_run_one(case, config, workdir, points, wandb))
        if hosts.is_first():
            sweep.write(folder, runs)
    return runs


def plan(
    reference: str, overrides: dict[str, str], axes: list[list[Choice]], seeds: list[int] | None
) -> Configs:
    """Makes and checks every run's config, so that a slip in the last is found before the first."""
    configs = {}
    for choices, seed in ((c, seed) for c in itertools.product(*axes) for seed in seeds or [0]):
        case = ",".join(name for name, _ in choices) or "default"
        config = settings.load(reference)
        for fields in (overrides, *(fields for _, fields in choices)):
            settings.override(config, fields)
        config.seed = seed if seeds else config.seed
        registry.check_fields(config)
        sources.check_present(data := tasks.for_config(config).data(), "train")
        if not sources.holdout_fraction(data) and "val" not in sources.split_names(data):
            raise UserError(
                "A sweep needs a validation split: pass --config.data.val_fraction=0.1."
            )
        if (case, config.seed) in configs:
            raise UserError(f"The run {case!r} with seed {config.seed} is listed twice.")
        configs[case, config.seed] = config
        if len(configs) > _MOST_RUNS:
            raise UserError(f"A sweep may have at most {_MOST_RUNS} runs.")
    return configs


def _run_one(
    case: str,
    config: ConfigDict,
    workdir: Workdir,
    points: int,
    wandb: str | None,
) -> sweep.SweepRun:
    recipe = tasks.for_config(config).config
    with hosts.synchronized():
        videos = len(sources.open_train_and_val(recipe.data)["train"].summaries)
    config.train.eval_every = -(-recipe.train.count_steps(videos) // points)
    task = train(config, workdir, TrainOptions(wandb))
    _, about, control = EvaluationJob(workdir, task, "val", "latest", True, "thin").measure()
    rows = [row for row in logs.read_history(workdir.path) if f"val/{config.train.best_by}" in row]
    scores = ({name: row.get(f"val/{name}") for name in control.headline} for row in rows)
    seen = (int(row["step"]) * config.train.batch_size for row in rows)
    curve = dict(zip(seen, scores, strict=True))
    return sweep.SweepRun(
        case, config.seed, config.train.best_by, curve, control.headline, about["trained"]
    )
