"""`omnistvg sweep`."""

import argparse
import itertools
import logging
import urllib.parse

from ml_collections import ConfigDict

from omnistvg_jax import settings, storage, tasks
from omnistvg_jax.cli.eval import measure
from omnistvg_jax.cli.train import train
from omnistvg_jax.errors import UserError
from omnistvg_jax.pipelines import sources
from omnistvg_jax.report import sweep
from omnistvg_jax.training import hosts, logs, runtime, trainer
from omnistvg_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)
_MOST_RUNS = 1000


def run(args: argparse.Namespace) -> None:
    runtime.start(args)
    runs = []
    with hosts.together():
        folder, configs = storage.to_path(args.workdir), _configs(args)
    for number, ((case, seed), (config, typed)) in enumerate(configs.items(), 1):
        _log.info("Run %d of %d: %s, seed %d", number, len(configs), case, seed)
        workdir = Workdir(folder / urllib.parse.quote(case, safe="=,") / f"seed={seed}")
        runs.append(_run_one(case, config, typed, workdir, args.points))
        if hosts.is_first():
            sweep.write(folder, runs)
    if hosts.is_first():
        print(sweep.table(runs), f"\nTable: {folder / 'sweep.csv'}\nPlot: {folder / 'sweep.png'}")


def _configs(args: argparse.Namespace) -> dict[tuple[str, int], tuple[ConfigDict, list[str]]]:
    """Makes and checks every run's config, so that a slip in the last is found before the first."""
    axes = [[(name, _fields(texts)) for name, *texts in args.case]] if args.case else []
    for field, *values in args.vary:
        if not values:
            raise UserError(f"--vary {field} needs values, as in --vary train.batch_size 8 16 32.")
        axes.append([(f"{field}={value}", _fields([f"{field}={value}"])) for value in values])
    configs = {}
    for *choices, seed in itertools.product(*axes, args.seeds or [None]):
        case = ",".join(name for name, _ in choices) or "default"
        config, typed = settings.load(args.config), []
        for fields in (args.overrides, *(fields for _, fields in choices)):
            settings.override(config, fields)
            typed += list(fields)
        config.seed = config.seed if seed is None else seed
        tasks.for_config(config)
        sources.check_present(config.data, "train")
        if not config.data.val_fraction and "val" not in sources.split_names(config.data):
            raise UserError(
                "A sweep needs a validation split: pass --config.data.val_fraction=0.1."
            )
        if (case, config.seed) in configs:
            raise UserError(f"The run {case!r} with seed {config.seed} is listed twice.")
        configs[case, config.seed] = config, typed
        if len(configs) > _MOST_RUNS:
            raise UserError(f"A sweep may have at most {_MOST_RUNS} runs.")
    return configs


def _fields(texts: list[str]) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text]:
        raise UserError(f"--case takes a name and then FIELD=VALUE pairs, not {wrong[0]!r}.")
    return dict(text.removeprefix("config.").split("=", 1) for text in texts)


def _run_one(
    case: str, config: ConfigDict, typed: list[str], workdir: Workdir, points: int
) -> sweep.Run:
    with hosts.together():
        videos = len(sources.open_training(config.data)["train"].summaries)
    config.train.eval_every = -(-trainer.count_steps(config.train, videos) // points)
    train(config, workdir, typed)
    *_, control = measure(workdir, config, "val", checkpoint="latest", swap=True)
    rows = [row for row in logs.read_history(workdir.path) if f"val/{config.train.best_by}" in row]
    curve = {
        int(row["step"]) * config.train.batch_size: {
            name: row.get(f"val/{name}") for name in control.headline
        }
        for row in rows
    }
    return sweep.Run(case, config.seed, config.train.best_by, curve, control.headline)
