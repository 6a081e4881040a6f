"""A model cannot learn a record that has more objects than it can find."""

from collections.abc import Iterator, Sequence

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.pipelines.checks.diagnostics import Problem
from omnistvg_jax.pipelines.records import TubeSummary


def check(summaries: Sequence[TubeSummary], field: str, most: int) -> None:
    """`most` is the value of the config's `field`."""
    if crowded := [summary for summary in summaries if len(summary.positions) > most]:
        needed = max(len(summary.positions) for summary in crowded)
        raise UserError(
            f"{len(crowded)} training records, the first {crowded[0].key!r}, have more objects "
            f"than {field}={most}, and the others would be learned as background. Pass "
            f"--config.{field}={needed}, or remove those records."
        )


def problems(truth: Annotation, field: str, most: int) -> Iterator[Problem]:
    if (count := len(truth.tubes)) > most:
        yield Problem(
            f"There are too many objects, {count}, for {field}={most}. Pass "
            f"--config.{field}={count}."
        )
