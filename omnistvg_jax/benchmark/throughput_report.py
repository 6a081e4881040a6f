"""Writes the results of `scaling --throughput` as tables, and as a JSON file."""

import dataclasses
from collections.abc import Sequence

import tabulate

from omnistvg_jax.benchmark import throughput_model
from omnistvg_jax.benchmark.throughput import Throughput, Timing
from omnistvg_jax.benchmark.throughput_model import Prediction
from omnistvg_jax.core import outputs, storage

FORMAT_VERSION = 1
_POOR_EFFICIENCY = 0.8
_REMEDIES = {
    "collectives": "Give each chip more examples in a microbatch.",
    "matching": "Set matcher=device.",
    "input": "Give each chip more cores and, on GPUs, a process of its own.",
    "checkpoints": "Save less often; train.checkpoint_minutes still applies.",
}


def write(path: storage.Path, measured: Throughput, gigabytes_per_second: float) -> str:
    """Returns the text to print."""
    rate, chips = (
        gigabytes_per_second * 1e9,
        throughput_model.CHIPS if measured.costs.traffic else (),
    )
    predictions = [throughput_model.predict(measured.costs, count, rate) for count in chips]
    content = {"format_version": FORMAT_VERSION, "measured": dataclasses.asdict(measured)}
    content |= {"bytes_per_second": rate, "predicted": list(map(vars, predictions))}
    outputs.write(path, storage.to_json(content))
    kind = f"Measured on devices of the kind {measured.device_kind!r}."
    if measured.is_simulated:
        kind += " They are simulated and share the same cores, so they show no real speed-up."
    blocks = [kind, "Strong scaling, with a fixed batch:", _timings(measured.strong)]
    blocks += ["Weak scaling, with a fixed batch on each device:", _timings(measured.weak)]
    if not predictions:
        blocks.append("One device has no collectives, so a prediction needs at least two.")
        return "\n\n".join(blocks)
    blocks.append(
        f"A prediction, not a measurement, for chips as fast as one of these, in a ring of "
        f"{gigabytes_per_second:g} GB/s, with {throughput_model.CHIPS_PER_HOST} on each host:"
    )
    return "\n\n".join([*blocks, _predictions(predictions), _first_limit(predictions)])


def _timings(timings: Sequence[Timing]) -> str:
    def speed_of_each(timing: Timing) -> float:
        return timing.batch_size / timing.seconds / timing.devices

    rows = [
        {
            "devices": x.devices,
            "batch": x.batch_size,
            "step, ms": f"{1e3 * x.seconds:,.1f}",
            "examples/s": f"{x.batch_size / x.seconds:,.1f}",
            "efficiency": f"{speed_of_each(x) / speed_of_each(timings[0]):.0%}",
            **{name: f"{share:.1%}" for name, share in x.shares.items()},
        }
        for x in timings
    ]
    return tabulate.tabulate(rows, "keys", "github", disable_numparse=True)


def _predictions(predictions: Sequence[Prediction]) -> str:
    rows = [
        {
            "chips": x.chips,
            "batch": f"{x.batch_size:,}",
            "step, ms": f"{1e3 * x.step_seconds:,.1f}",
            "efficiency": f"{x.efficiency:.0%}",
            **{f"{name}, ms": f"{1e3 * lost:,.1f}" for name, lost in x.lost_seconds.items()},
        }
        for x in predictions
    ]
    return tabulate.tabulate(rows, "keys", "github", disable_numparse=True)


def _first_limit(predictions: Sequence[Prediction]) -> str:
    if not (poor := next((x for x in predictions if x.efficiency < _POOR_EFFICIENCY), None)):
        return f"The predicted efficiency stays above {_POOR_EFFICIENCY:.0%}."
    cause = max(poor.lost_seconds, key=poor.lost_seconds.__getitem__)
    return (
        f"The predicted efficiency is below {_POOR_EFFICIENCY:.0%} from {poor.chips} chips, where "
        f"most is lost to {cause}. {_REMEDIES[cause]}"
    )
