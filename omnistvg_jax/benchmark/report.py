"""Times a report of many videos in a browser."""

import dataclasses
import pathlib
import shutil
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

from omnistvg_jax.benchmark.timing import timed
from omnistvg_jax.core import optional
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.pipelines.synthetic import shapes
from omnistvg_jax.report import document, tubes
from omnistvg_jax.tasks.base import Evaluation

_FILES = 8
_DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def chromium() -> str | None:
    names = "chromium", "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


def measure(videos: int, repeats: int) -> dict[str, Any]:
    browsers = optional.require("playwright.sync_api", "Timing a report", "playwright")
    if not (program := chromium()):
        raise UserError("Timing a report needs Chromium or Chrome on the PATH.")
    with tempfile.TemporaryDirectory() as name, browsers.sync_playwright() as playwright:
        path, opening, filtering = pathlib.Path(name, "report.html"), [], []
        evaluation = _made_up(path.parent, videos)
        writing = timed(lambda: _write(path, evaluation))
        browser = playwright.chromium.launch(executable_path=program)
        for _ in range(repeats):
            with browser.new_page() as page:
                opening.append(_until_drawn(page, page.goto, path.as_uri()))
                filtering.append(_until_drawn(page, page.get_by_label("Search").fill, "red"))
        return {
            "videos": videos,
            "report_mb": path.stat().st_size / 1e6,
            "writing_s": writing,
            "opening_s": statistics.median(opening),
            "filtering_s": statistics.median(filtering),
        }


def _until_drawn(page: Any, act: Callable[[str], object], text: str) -> float:
    return timed(lambda: (act(text), page.evaluate(_DRAWN)))


def _made_up(folder: pathlib.Path, videos: int) -> Evaluation:
    """The records share a few generated files. Each prediction is its label, some frames late."""
    shapes.generate(folder, {"test": _FILES}, 0)
    files = list(annotations.read_annotations(folder / "annos/test.json").items())
    truths, guesses = {}, {}
    for number in range(videos):
        video, truth = files[number % _FILES]
        truths[key := f"video-{number}"] = dataclasses.replace(truth, video=video)
        guesses[key] = Grounding.from_event(truth).shifted(frames=number % 11)
    scores = {name: metrics.score(truths, guesses, name) for name in metrics.PROTOCOLS}
    return Evaluation(truths, guesses, scores, {}, "")


def _write(path: pathlib.Path, evaluation: Evaluation) -> None:
    found = tubes.build_content(evaluation, document.ReportContext({}), path.parent / "videos", 0)
    document.write(path, "benchmark", [], found, {}, [])
