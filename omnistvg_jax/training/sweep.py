"""Trains one run for every combination of config overrides and seeds."""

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
from omnistvg_jax.report.history import read_history
from omnistvg_jax.training.evaluation import EvaluationJob
from omnistvg_jax.training.run import TrainOptions, train

_log = logging.getLogger(__name__)
_MAX_RUNS = 1000
Axis = list[tuple[str, dict[str, str]]]  # The name and the overrides of each alternative.
Configs = dict[tuple[str, int], ConfigDict]  # By the combination's name and the seed.


def plan(
    name: str, overrides: dict[str, str], axes: list[Axis], seeds: list[int] | None
) -> Configs:
    """Builds and checks every run's config, so that a mistake is found before the first trains."""
    configs = {}
    for choices, seed in ((c, seed) for c in itertools.product(*axes) for seed in seeds or [0]):
        case, config = ",".join(label for label, _ in choices) or "default", settings.load(name)
        for fields in (overrides, *(fields for _, fields in choices)):
            settings.override(config, fields)
        config.seed = seed if seeds else config.seed
        registry.check_fields(config)
        sources.check_present(data := tasks.for_config(config).data(), "train")
        if not sources.holdout_fraction(data) and "val" not in sources.split_names(data):
            raise UserError("A sweep needs a validation split: set data.val_fraction, say to 0.1.")
        if (case, config.seed) in configs:
            raise UserError(f"The run {case!r} with seed {config.seed} is listed twice.")
        configs[case, config.seed] = config
        if len(configs) > _MAX_RUNS:
            raise UserError(f"A sweep may have at most {_MAX_RUNS} runs.")
    return configs


def run(
    configs: Configs, folder: storage.Path, points: int, wandb: str | None
) -> list[sweep.SweepRun]:
    """Trains each run with `points` validations, and ends it with the swapped-sentence control."""
    runs = []
    for number, ((case, seed), config) in enumerate(configs.items(), 1):
        _log.info("Run %d of %d: %s, seed %d", number, len(configs), case, seed)
        workdir = Workdir(folder / urllib.parse.quote(case, safe="=,") / f"seed={seed}")
        recipe, metric = tasks.for_config(config).config, config.train.best_by
        with hosts.synchronized():
            videos = len(sources.open_train_and_val(recipe.data)["train"].summaries)
        config.train.eval_every = -(-recipe.train.count_steps(videos) // points)
        task = train(config, workdir, TrainOptions(wandb))
        job = EvaluationJob(workdir, task, "val", "latest", swap=True, long_videos="thin")
        _, metadata, control = job.score()
        curve = {}  # The validation scores, by the number of examples seen.
        for row in read_history(workdir.path):
            if f"val/{metric}" in row:
                examples = int(row["step"]) * config.train.batch_size
                curve[examples] = {name: row.get(f"val/{name}") for name in control.headline}
        runs.append(
            sweep.SweepRun(case, seed, metric, curve, control.headline, metadata["trained"])
        )
        if hosts.is_first():
            sweep.write(folder, runs)
    return runs
