"""Rules that config fields must meet, checked before any slow work starts."""

import dataclasses
import fnmatch
import math
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import settings
from omnistvg_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Rule:
    holds: Callable[[Any], bool]
    expectation: str


def between(low: float, high: float = math.inf) -> Rule:
    expectation = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    return Rule(lambda value: low <= value <= high and value != math.inf, expectation)


def one_of(*choices: object) -> Rule:
    return Rule(lambda value: value in choices, "one of " + ", ".join(map(str, choices)))


def sizes(fewest: int, most: int, largest: int = 4096) -> Rule:
    count = fewest if fewest == most else f"{fewest} to {most}"
    return Rule(
        lambda value: fewest <= len(value) <= most and all(1 <= v <= largest for v in value),
        f"{count} whole numbers from 1 to {largest}",
    )


POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
BELOW_ONE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
_LOCAL = Rule(lambda value: "://" not in value, "a folder on the machine that prepares the data")

# The fields that the trainer reads, whatever the task.
_TRAINER_RULES = {
    "seed": between(0, 2**31 - 1),
    "matcher": one_of("host", "device"),
    "parallel.mode": one_of("jit", "pmap"),
    "parallel.fsdp": between(1),
    "data.source": _LOCAL,
    "data.features": _LOCAL,
    "data.val_fraction": BELOW_ONE,
    "data.max_skipped": between(0, 1),
    "data.buckets": between(1, 32),
    "model.dtype": one_of("auto", "float32", "bfloat16"),
    "optimizer.name": one_of("adamw", "lamb"),
    "optimizer.scaling": one_of("none", "linear", "sqrt"),
    "optimizer.base_batch_size": between(1),
    "optimizer.learning_rate": between(0),
    "optimizer.part_rates.*": between(0),
    "optimizer.weight_decay": between(0),
    "optimizer.clip_norm": POSITIVE,
    "optimizer.warmup": BELOW_ONE,
    "optimizer.drop_after": between(0, 1),
    "optimizer.ema_decay": BELOW_ONE,
    "train.batch_size": between(1, 65536),
    "train.accumulate": between(1),
    "train.max_skipped": between(1),
    "train.epochs": between(1, 100_000),
    "train.steps": between(0, 10**9),
    "train.*_every": between(1),
    "inference.videos_per_device": between(1, 4096),
}


def check_trainer(config: ConfigDict) -> None:
    check(config, _TRAINER_RULES)
    check(config, {"train.accumulate": between(1, config.train.batch_size)})
    if config.parallel.mode == "pmap" and config.parallel.fsdp > 1:
        raise UserError("config.parallel.fsdp needs parallel.mode=jit; pmap keeps whole copies.")


def check(config: ConfigDict, rules: Mapping[str, Rule]) -> None:
    """Applies each rule to the fields that its name, which may hold `*`, matches."""
    fields = settings.flatten(config)
    for pattern, rule in rules.items():
        for name in fnmatch.filter(fields, pattern):
            if not rule.holds(fields[name]):
                raise UserError(f"config.{name} must be {rule.expectation}, not {fields[name]!r}.")
