import dataclasses

import pytest

from omnistvg_jax.formats import annotations
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.report import tubes as report
from omnistvg_jax.tasks.base import Evaluation

PAINTED = """canvas => canvas.getContext("2d")
    .getImageData(0, 0, canvas.width, canvas.height).data.some(value => value > 0)"""
SEEK = """(video, share) => { video.pause(); video.currentTime = share * video.duration; }"""


@pytest.fixture
def browse(browser):
    def visit(path):
        browser.goto(path.as_uri())
        browser.wait_for_function("document.querySelector('video').readyState >= 2")
        return browser

    return visit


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
    evaluation = Evaluation(
        truths, truths, {"strict": metrics.score(truths, truths, "strict")}, {}, ""
    )
    report.write(tmp_path / "report.html", evaluation, [markup], [], shapes / "videos", 0)
    page = browse(tmp_path / "report.html")
    assert page.locator("mark").first.inner_text() == markup and not page.locator("img").count()

    canvas, timeline = page.query_selector("canvas"), page.locator(".timeline")
    page.locator("video").evaluate(SEEK, 0.01 if truth.start else 0.99)
    page.wait_for_function(f"canvas => !({PAINTED})(canvas)", arg=canvas)
    middle = (truth.start + truth.end) / 2 / truth.num_frames
    timeline.click(position={"x": middle * timeline.bounding_box()["width"], "y": 4})
    page.wait_for_function(PAINTED, arg=canvas)


def test_the_report_of_moments_shows_timelines_and_saliency(moments_run, browser):
    browser.goto((moments_run / "eval/report.html").as_uri())
    assert browser.locator(".case svg[aria-label='saliency by time']").count() == 8
    assert browser.locator(".case .span.predicted").first.bounding_box()["width"] > 1
    assert "MR-full-mIoU" in browser.locator(".tables").inner_text()
