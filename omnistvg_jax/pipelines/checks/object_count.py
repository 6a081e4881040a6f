"""Checks that no record has more objects than the config's `field`, whose value is `limit`."""

from collections.abc import Iterator, Sequence

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.pipelines.checks.diagnostics import Problem
from omnistvg_jax.pipelines.records import TubeSummary


def check(summaries: Sequence[TubeSummary], field: str, limit: int) -> None:
    if too_many := [summary for summary in summaries if len(summary.positions) > limit]:
        needed = max(len(summary.positions) for summary in too_many)
        raise UserError(
            f"{len(too_many)} training records, the first {too_many[0].key!r}, have more objects "
            f"than {field}={limit}, and the others would be learned as background. Pass "
            f"--config.{field}={needed}, or remove those records."
        )


def problems(label: Annotation, field: str, limit: int) -> Iterator[Problem]:
    if (count := len(label.tubes)) > limit:
        fix = f"Pass --config.{field}={count}."
        yield Problem(f"There are too many objects, {count}, for {field}={limit}. {fix}")
