import dataclasses
import shutil

import pytest
from playwright import sync_api

from omnistvg_jax import annotations
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.report import page as report

PAINTED = """canvas => canvas.getContext("2d")
    .getImageData(0, 0, canvas.width, canvas.height).data.some(value => value > 0)"""
SEEK = """(video, share) => { video.pause(); video.currentTime = share * video.duration; }"""


@pytest.fixture
def browse():
    """Opens a file, and afterwards checks that it raised no error and fetched nothing."""
    names = "chromium", "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_api.sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=program, args=flags).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))

        def visit(path):
            page.goto(path.as_uri())
            page.wait_for_function("document.querySelector('video').readyState >= 2")
            return page

        yield visit
    assert faults == []


def test_a_runs_report_plays_its_videos_and_shows_its_curves(run, browse):
    page = browse(run / "eval/report.html")
    page.wait_for_function("document.querySelector('video').currentTime > 0.2")
    assert page.locator(".case video").count() == 8
    assert page.locator("table").count() == 2
    assert page.locator(".chart svg[aria-label='loss by step']").is_visible()


def test_boxes_follow_the_timeline_and_users_text_stays_text(shapes, tmp_path, browse):
    key = "test-00000.mp4"
    truth = annotations.read_groundings(shapes / "annos/test.json")[key]
    words = truth.caption.split()
    words[truth.tubes[0].position_id] = markup = "</script><img/src=x>"
    truths = {key: dataclasses.replace(truth, caption=" ".join(words))}
    report.write(
        tmp_path / "report.html",
        annotations=truths,
        predictions=truths,
        scores={"strict": metrics.score(truths, truths, "strict")},
        videos=shapes / "videos",
        position_base=0,
        notes=[markup],
        history=[],
    )
    page = browse(tmp_path / "report.html")
    assert page.locator("mark").first.inner_text() == markup and not page.locator("img").count()

    canvas, timeline = page.query_selector("canvas"), page.locator(".timeline")
    page.locator("video").evaluate(SEEK, 0.01 if truth.start else 0.99)
    page.wait_for_function(f"canvas => !({PAINTED})(canvas)", arg=canvas)
    middle = (truth.start + truth.end) / 2 / truth.num_frames
    timeline.click(position={"x": middle * timeline.bounding_box()["width"], "y": 4})
    page.wait_for_function(PAINTED, arg=canvas)
