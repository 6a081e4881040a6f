"""The report, in a browser."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from omnistvg_jax import cli
from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.report import document, moments, tubes
from omnistvg_jax.tasks.base import Evaluation
from tests import helpers

MARKUP = "</script><img/src=x>&amp;"
# How many of the canvas's pixels are white, as the true boxes' dashes are, and how many are not.
PAINTED = """() => {
    const canvas = document.querySelector("canvas"), counts = [0, 0];
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    for (const pixel of new Uint32Array(data.buffer)) if (pixel) counts[+(pixel != 0xffffffff)]++;
    return counts;
}"""


def keys(page):
    return page.locator(".row button").all_inner_texts()


def opened(page, key):
    page.get_by_label("Search").fill(key)
    if page.locator(".row [aria-expanded=false]").count():
        page.locator(".row").click()
    return page.locator(".details")


def fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    return page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.fixture
def report(shapes, tmp_path, browser, monkeypatch):
    """Opens 150 copies of one video with two objects, of which a few have a fault each."""
    name, truth = next(
        (key, truth)
        for key, truth in annotations.read_annotations(shapes / "annos/test.json").items()
        if len({tube.position_id for tube in truth.tubes}) > 1 and truth.start
    )
    monkeypatch.setattr(document, "_NUM_EMBEDDED", 1)
    first, other = truth.tubes[0], truth.tubes[-1]
    words = truth.caption.split()
    words[first.position_id] = MARKUP
    truth = dataclasses.replace(truth, video=name, caption=" ".join(words))
    faults = {
        "lacks": truth.tubes[1:],
        "adds": (*truth.tubes, other, other, other),
        MARKUP: (dataclasses.replace(first, position_id=other.position_id), *truth.tubes[1:]),
    }
    perfect = Grounding.from_event(truth)
    guesses = {f"v{n}": perfect for n in range(146)}
    guesses |= {key: dataclasses.replace(perfect, tubes=own) for key, own in faults.items()}
    truths = dict.fromkeys([*guesses, "broken"], truth)
    scores = {name: metrics.score(truths, guesses, name) for name in metrics.PROTOCOLS}

    def visit(given=None):
        context = document.ReportContext(
            skipped := {"broken": f"{MARKUP} is missing."}, given or {}
        )
        evaluation = Evaluation(truths, guesses, scores, {}, "")
        found = tubes.build_content(evaluation, context, shapes / "videos", 0)
        document.write(tmp_path / "a.html", MARKUP, [MARKUP], found, skipped, [])
        browser.goto((tmp_path / "a.html").as_uri())
        return browser

    visit.truth = truth
    return visit


def test_any_video_is_found_by_sorting_or_searching_and_says_why_it_scored_so(report):
    page = report()
    assert len(keys(page)) == 100
    page.get_by_role("button", name="Show more").click()
    assert len(keys(page)) == 150
    page.get_by_role("button", name="vIoU").first.click()
    assert keys(page)[0] == "broken" and set(keys(page)[1:3]) == {"lacks", "adds"}
    page.get_by_label("Search").fill("UNMATCHED tubes")
    assert keys(page) == ["adds"]
    strict, official = map(float, page.locator(".row td").all_inner_texts()[2:4])
    assert strict < 60 and official > 90
    assert opened(page, "adds").get_by_text("unmatched: the tube").count() == 3
    assert opened(page, "lacks").get_by_text("missed", exact=True).count() == 1
    assert opened(page, "v77").get_by_text("vIoU 100.0").count() == len(report.truth.tubes)
    expect(opened(page, "broken")).to_contain_text(f"scores zero: {MARKUP} is missing.")
    page.get_by_text("The unusable records").click()
    expect(page.locator(".skipped li")).to_have_text(f"broken: {MARKUP} is missing.")
    points = list(map(float, page.locator(".breakdown b").all_inner_texts()))
    assert sum(points) == pytest.approx(100, abs=0.3) and points[-1] == 0.7

    page.get_by_label("Search").fill("")
    page.get_by_role("button", name="video").click()
    assert keys(page)[0] == page.locator("h1").inner_text() == MARKUP
    page.locator(".row").first.click()
    expect(page.locator(".details").first).to_contain_text("a wrong word")
    assert not page.locator("img").count() and fits_a_phone(page)


def test_both_kinds_of_box_follow_the_timeline_and_stay_in_full_screen(report):
    page, truth = report(), report.truth
    page.locator("video").scroll_into_view_if_needed()
    page.wait_for_function("document.querySelector('video').currentTime > 0.1")
    page.get_by_role("button", name="Pause").click()
    assert page.locator(".controls").bounding_box()["y"] > sum(
        page.locator("video").bounding_box()[side] for side in ("y", "height")
    )
    track = page.locator(".track").first
    track.click(position={"x": 1, "y": 4})
    page.wait_for_function(f"({PAINTED})()[1] == 0")
    middle = (truth.start + truth.end) / 2 / truth.num_frames
    track.click(position={"x": middle * track.bounding_box()["width"], "y": 4})
    page.wait_for_function(f"({PAINTED})().every(count => count > 20)")  # They coincide.
    page.get_by_label("true, dashed").uncheck()
    page.wait_for_function(f"({PAINTED})()[0] == 0")
    page.get_by_role("button", name="Full screen").click()
    page.wait_for_function(
        f"document.fullscreenElement?.querySelector('canvas') && ({PAINTED})()[1]"
    )


def test_the_control_shows_and_colours_the_sentence_that_was_given(report):
    given = " ".join(f"w{n}" for n in range(30))
    case = opened(report({"v77": given}), "v77")
    assert case.locator(".sentence").inner_text() == given
    marked = {f"w{tube.position_id}" for tube in report.truth.tubes}
    assert set(case.locator(".sentence mark").all_inner_texts()) == marked
    expect(case).to_contain_text(f"The labels are for another sentence: {report.truth.caption}")


def test_a_runs_report_says_what_it_is_and_its_curves_can_be_read(run, browser):
    browser.goto((run / "eval/report.html").as_uri())
    expect(browser.locator("h1")).to_have_text("run: OmniTube")
    expect(browser.locator("main")).to_contain_text("Evaluated on 20")
    chart = browser.locator(".chart").first
    assert chart.locator("text").count() > 5
    chart.locator("svg").first.hover(position={"x": 1, "y": 50})
    assert (
        chart.locator("figcaption").inner_text().startswith(f"loss {helpers.losses(run)[0]:.4g} ")
    )
    assert fits_a_phone(browser)


def test_a_report_is_rebuilt_without_weights_and_plays_what_is_asked(
    run, tmp_path, browser, monkeypatch, capsys
):
    workdir = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    monkeypatch.setattr(document, "_NUM_EMBEDDED", 1)

    def playing(*flags):
        assert cli.main(["report", f"--workdir={workdir}", *flags]) == 0
        browser.goto((workdir / "eval/report.html").as_uri())
        browser.get_by_label("only those with a video").check()
        return set(keys(browser))

    usual = playing()
    assert len(usual) == 2
    asked = sorted({f"test-0000{n}.mp4" for n in range(8)} - usual)[:2]
    assert playing("--show", *asked) == {*usual, *asked}

    def refusal(*flags):
        assert cli.main(["report", f"--workdir={workdir}", *flags]) == 1
        return capsys.readouterr().err

    assert "did you mean 'test-00003.mp4'" in refusal("--show", "test-00003")
    shutil.rmtree(workdir / "eval_swapped", ignore_errors=True)
    assert "holds no evaluation" in refusal("--swap-sentences")
    helpers.edit_json(workdir / "eval/metrics.json", lambda m: m["strict"]["all"].update(m_vIoU=99))
    assert "no longer score what they did" in refusal()


def test_every_query_has_its_score_and_its_ranked_moments(moments_run, tmp_path, browser):
    workdir = shutil.copytree(moments_run, tmp_path / "copy")
    (workdir / "eval/report.html").unlink()
    assert cli.main(["report", f"--workdir={workdir}"]) == 0
    stored = json.loads((workdir / "eval/metrics.json").read_text())
    for name, whole in (("IoU", "MR-full-mIoU"), ("AP", "MR-full-mAP")):
        each = [own[name] for own in stored["queries"].values()]
        assert np.mean(each) == pytest.approx(stored[whole], abs=0.02)
    browser.goto((workdir / "eval/report.html").as_uri())
    expect(browser.locator(".count")).to_have_text(f"{len(each)} of {len(each)}")
    assert float(browser.locator(".breakdown b").first.inner_text()) == pytest.approx(
        stored["MR-full-mIoU"], abs=0.06
    )
    expect(browser.locator(".timeline-row", has_text="rank 2")).to_contain_text("confidence 0.")
    assert browser.locator(".axis span").count() == 5 and fits_a_phone(browser)


def test_saliency_ends_where_the_features_do_and_a_control_shows_its_query(tmp_path, browser):
    query = queries.Query(1, "its own", MARKUP, 100, np.zeros((0, 2)))
    answer = Grounding(moments=np.array([[0, 10, 0.5]]), saliency=np.arange(25.0))
    evaluation = Evaluation({"1": query}, {"1": answer}, {}, {}, "")
    found = moments.build_content(evaluation, document.ReportContext({}, {"1": MARKUP}), 2)
    document.write(tmp_path / "a.html", "", [], found, {}, [])
    browser.goto((tmp_path / "a.html").as_uri())
    assert browser.locator(".saliency polyline").get_attribute("points").endswith(" 49,0")
    assert browser.locator(".sentence").inner_text() == MARKUP
    assert not browser.locator("img").count()
