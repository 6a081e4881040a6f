"""Predicts a step's time on more chips than are at hand, from what was measured on fewer."""

import dataclasses
from collections.abc import Mapping

from omnistvg_jax.training.signals import MAX_SAVING_SHARE

CHIPS = 8, 16, 32, 64, 128, 256
CHIPS_PER_HOST = 8
HOP_SECONDS = 5e-6  # The latency between two neighbours of a ring.


@dataclasses.dataclass(frozen=True)
class Traffic:
    """A step's collectives, as passes round a ring. An all-reduce takes two, and any other one."""

    passes: int
    bytes: int  # The sum over those passes of the whole array's size.


@dataclasses.dataclass(frozen=True)
class StepCosts:
    """What a step costs with a fixed number of examples on each device."""

    examples: int  # On each device.
    step_seconds: float  # On the fewest devices, with the batch already there.
    host_matching_seconds: float  # The part of that in which one device waits for the host.
    loading_seconds: float  # For each example, with nothing else running.
    save_blocks_seconds: float  # How long a checkpoint stops the training,
    save_seconds: float  # and how long it takes to be written.
    checkpoint_steps: int  # The interval in steps, or 0 if it is `checkpoint_examples`.
    checkpoint_examples: int
    may_skip_saves: bool
    traffic: Mapping[int, Traffic]  # By the number of devices, which is at least two.


@dataclasses.dataclass(frozen=True)
class Prediction:
    chips: int
    batch_size: int
    step_seconds: float
    efficiency: float  # The share of perfect scaling.
    lost_seconds: dict[str, float]  # In each step, by the cause.


def predict(costs: StepCosts, chips: int, bytes_per_second: float) -> Prediction:
    """Keeps the examples on each chip fixed. No communication overlaps with the arithmetic."""
    batch_size, local = costs.examples * chips, min(chips, CHIPS_PER_HOST)
    traffic = _extrapolate(costs.traffic, chips)
    ring = traffic.passes * HOP_SECONDS + traffic.bytes / chips / bytes_per_second
    # The callbacks of a host's chips hold Python's lock in turn.
    lost = {
        "collectives": (chips - 1) * ring,
        "matching": (local - 1) * costs.host_matching_seconds,
    }
    busy = costs.step_seconds + sum(lost.values())
    lost["input"] = max(local * costs.examples * costs.loading_seconds - busy, 0)
    between = costs.checkpoint_steps or max(costs.checkpoint_examples / batch_size, 1)
    # A save waits for the one before it to be written.
    waiting = costs.save_seconds / between - busy - lost["input"]
    saving = max(costs.save_blocks_seconds / between, waiting)
    limit = (busy + lost["input"]) * MAX_SAVING_SHARE / (1 - MAX_SAVING_SHARE)
    lost["checkpoints"] = min(saving, limit) if costs.may_skip_saves else saving
    seconds = costs.step_seconds + sum(lost.values())
    return Prediction(chips, batch_size, seconds, costs.step_seconds / seconds, lost)


def _extrapolate(traffic: Mapping[int, Traffic], chips: int) -> Traffic:
    """The gradients have a fixed size, and what a loss gathers grows with the batch."""
    *others, most = sorted(traffic)
    last, slope = traffic[most], 0.0
    if others:
        slope = max((last.bytes - traffic[others[-1]].bytes) / (most - others[-1]), 0)
    return Traffic(last.passes, max(round(last.bytes + slope * (chips - most)), 0))
