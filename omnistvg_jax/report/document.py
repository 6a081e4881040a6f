"""What the reports share: each is one HTML file that needs no network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.report import curves

History = Sequence[Mapping[str, float]]  # The rows of metrics.jsonl.
_CASES = 4  # Of the best, and of the worst.


def sections(scores: Mapping[str, float], describe: Callable[[str], Any]) -> dict[str, list[Any]]:
    ranked = sorted(scores, key=lambda key: -scores[key])
    best = ranked[: min(_CASES, (len(ranked) + 1) // 2)]
    chosen = {"Best cases": best, "Worst cases": ranked[len(best) :][::-1][:_CASES]}
    return {title: list(map(describe, keys)) for title, keys in chosen.items() if keys}


def write(path: storage.Path, template: str, history: History, **values: Any) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template(template).render(charts=curves.charts(history), **values)
    outputs.write(path, page.encode(errors="replace"))
