"""The report, in a browser."""

import dataclasses
import itertools
import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import omnistvg_jax
from omnistvg_jax import cli, settings
from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.formats.grounding import Annotation, Grounding, Tube
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.report import clips, document, moments, tubes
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
# Records the boxes and the labels of the latest picture, in the order in which they are drawn.
RECORD_DRAWING = """for (const name of ["scale", "strokeRect", "fillRect"]) {
    const real = CanvasRenderingContext2D.prototype[name];
    CanvasRenderingContext2D.prototype[name] = function (...values) {
        name == "scale" ? window.drawn = [] : drawn.push([name, ...values]);
        real.apply(this, values);
    };
}"""


def keys(page):
    return page.locator(".row button").all_inner_texts()


def opened(page, key):
    page.get_by_label("Search").fill(key)
    if page.locator(".row [aria-expanded=false]").count():
        page.locator(".row").click()
    return page.locator(".details")


def paused_at(page, frame):
    page.locator("video").scroll_into_view_if_needed()
    page.wait_for_function("document.querySelector('video').currentTime > 0.1")
    page.get_by_label("Frame").focus()
    page.keyboard.press("ArrowRight")
    page.get_by_label("Frame").fill(str(frame))


def copy_of(run, folder):
    return shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoints"))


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

    def visit(given=None, **more):
        context = document.ReportContext(
            skipped := {"broken": f"{MARKUP} is missing."}, given or {}, **more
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
    assert keys(page)[0] == "broken" and set(keys(page)[1:3]) == {"lacks", "adds"}
    page.get_by_role("button", name="Show more").click()
    assert len(keys(page)) == 150
    page.get_by_role("button", name="vIoU").first.click()
    page.get_by_role("button", name="Show more").click()
    assert keys(page)[-1] == "broken" and set(keys(page)[-3:-1]) == {"lacks", "adds"}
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
    page, truth = report(shown=["v77"]), report.truth
    opened(page, "v77")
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


def test_the_search_reads_every_cause_and_phrases_and_still_applies_after_back(report):
    page = report()
    search, (first, second, *_) = page.get_by_label("Search"), report.truth.caption.split()
    for text, count in (
        ("wrong word", 1),  # It costs no points, so it is never the main error.
        (f"{second} {first}", 150),
        (f'"{second} {first}"', 0),
        (f'v77 "{first}  {second}"', 1),
        (f"“{second} {first}", 0),
        (f'"v77 {first}"', 0),  # A phrase does not run from one column into the next.
    ):
        search.fill(text)
        expect(page.locator(".count")).to_have_text(f"{count} of 150")
    search.fill("v")
    page.get_by_label("only those with a video").check()
    before = keys(page)
    page.goto("data:text/html,elsewhere")
    page.go_back()
    expect(search).to_have_value("v")
    expect(page.locator(".row button")).to_have_text(before)


def test_a_matched_tube_has_its_objects_number_and_no_other_tube_does(tmp_path, browser):
    def event(kind, *places):
        boxes = [(word, np.array([[x, 0, x + 10, 10.0]] * 2)) for word, x in places]
        own = tuple(Tube(word, 0, corners) for word, corners in boxes)
        return kind("dogs chase cat", 100, 100, 1, 2, 0, 2, own)

    truths = {"a": event(Annotation, (0, 0), (0, 20), (0, 40), (2, 60))}
    guesses = {"a": event(Grounding, (0, 80), (0, 20), (0, 0), (2, 40), (2, 90))}
    scores = {name: metrics.score(truths, guesses, name) for name in metrics.PROTOCOLS}
    evaluation = Evaluation(truths, guesses, scores, {}, "")
    found = tubes.build_content(evaluation, document.ReportContext({}), tmp_path, 0)
    document.write(tmp_path / "a.html", "", [], found, {}, [])
    browser.goto((tmp_path / "a.html").as_uri())
    assert browser.locator(".timeline-row > :first-child").all_inner_texts()[1:] == [
        'dog 1 vIoU 100.0, by the tube "dog 1"',
        'dog 2 vIoU 100.0, by the tube "dog 2"',
        'dog 3 vIoU 100.0, by the tube "cat (on dog 3)": a wrong word',
        "cat missed",
        'dog 4 unmatched: the tube "dog 4"',
        'cat 2 unmatched: the tube "cat 2"',
    ]


def test_a_row_says_which_points_are_lost_and_a_smaller_cause_is_found(tmp_path, browser):
    causes = {"scored": 0.5, "scored, with wrong words": 0.1, "span errors": 0.1}
    row = document.ReportRow("a", [], [60], causes | {"missed objects": 0.3, "loose boxes": 0})
    content = document.ReportContent("tubes", {}, ["vIoU"], [row])
    document.write(tmp_path / "a.html", "", [], content, {}, [])
    browser.goto((tmp_path / "a.html").as_uri())
    expect(opened(browser, '"span errors"').locator(".points")).to_have_text(
        "Scored 60.0 of 100 points of vIoU, 10.0 of them with wrong words. "
        "Points lost: span errors 10.0 · missed objects 30.0."
    )
    expect(browser.locator(".breakdown h3:text('Points lost') + span")).to_have_text("span errors")
    browser.get_by_label("Search").fill("loose boxes")
    assert not keys(browser)


def test_labels_lie_above_all_boxes_inside_the_picture_and_clear_of_each_other(report, browser):
    browser.add_init_script(RECORD_DRAWING)
    page, truth = report(shown=["adds"]), report.truth
    opened(page, "adds")  # Four of its tubes and one of its objects have the same box.
    paused_at(page, (truth.start + truth.end) // 2)
    drawn, screen = page.evaluate("drawn"), page.locator("canvas").bounding_box()
    count = 2 * len(truth.tubes) + 3
    assert [name for name, *_ in drawn[-count - 1 :]] == ["strokeRect", *["fillRect"] * count]
    labels = np.array([[x, y, x + w, y + h] for _, x, y, w, h in drawn[-count:]])
    assert (
        labels.min() >= 0 and (labels[:, 2:] <= [screen["width"] + 1, screen["height"] + 1]).all()
    )
    for a, b in itertools.combinations(labels, 2):
        assert (a[2:] < b[:2]).any() or (b[2:] < a[:2]).any()


def test_an_object_that_is_out_of_view_has_no_label(report, browser):
    browser.add_init_script(RECORD_DRAWING)
    truth = report.truth
    for tube in truth.tubes:
        tube.boxes_xyxy[truth.start + 1 - tube.start] = 0
    opened(page := report(shown=["v77"]), "v77")
    paused_at(page, truth.start)
    assert page.evaluate("drawn")
    page.keyboard.press("ArrowRight")
    assert not page.evaluate("drawn")


def test_the_player_steps_by_frames_and_a_search_does_not_restart_it(report):
    page, fps = report(shown=["v77"]), report.truth.fps
    opened(page, "v77")
    paused_at(page, 7)
    assert page.get_by_label("Frame").bounding_box()["width"] > 500
    for key, frame in (("ArrowRight", 8), ("ArrowLeft", 7), ("Home", 0), ("ArrowLeft", 0)):
        page.keyboard.press(key)
        expect(page.locator(".position")).to_have_text(f"{frame / fps:.2f} s, frame {frame}")
    page.get_by_label("Frame").fill("9")
    for text in ("v7", "nothing", "v77"):
        page.get_by_label("Search").fill(text)
    expect(page.locator(".position")).to_contain_text("frame 9")
    assert page.locator("video").evaluate("v => v.paused && v.currentTime") == pytest.approx(
        9.5 / fps, abs=1e-3
    )
    page.get_by_role("button", name="Play").click()
    page.locator("video").evaluate("v => window.playing = v")
    page.get_by_label("Search").fill("v77 ")
    page.wait_for_function("playing.isConnected && !playing.paused && playing.currentTime > 2")


def test_a_thinned_clip_says_so_and_shows_the_videos_own_frame_numbers(report, monkeypatch):
    monkeypatch.setattr(clips, "_MAX_FRAMES", 5)
    page, count = report(), report.truth.num_frames
    paused_at(page, 4)
    expect(page.locator(".position")).to_contain_text(f"frame {count - 1}")
    expect(page.locator(".player")).to_contain_text(f"has 5 of the video's {count} frames")


def test_a_key_stays_one_word_of_the_command_that_embeds_its_video(report):
    page = report(command=["omnistvg", "report", "--workdir=it's $HOME"])
    command = opened(page, "wrong word").locator(".command").inner_text()
    assert shlex.split(command)[2:] == ["--workdir=it's $HOME", f"--show={MARKUP}"]
    assert not page.locator("img").count()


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
    expect(chart).not_to_be_in_viewport()
    browser.get_by_role("link", name="Training curves").click()
    expect(chart).to_be_in_viewport()
    expect(browser.get_by_role("link", name="Every video")).to_be_in_viewport()
    assert chart.locator("text").count() > 5
    chart.locator("svg").first.hover(position={"x": 1, "y": 50})
    assert (
        chart.locator("figcaption").inner_text().startswith(f"loss {helpers.losses(run)[0]:.4g} ")
    )
    assert fits_a_phone(browser)


def test_a_report_is_rebuilt_without_weights_and_plays_what_is_asked(
    run, tmp_path, browser, monkeypatch, capsys
):
    workdir = copy_of(run, tmp_path / "copy")
    monkeypatch.setattr(document, "_NUM_EMBEDDED", 1)

    def playing(*flags):
        assert cli.main(["report", f"--workdir={workdir}", *flags]) == 0
        browser.goto((workdir / "eval/report.html").as_uri())
        browser.get_by_label("only those with a video").check()
        return set(keys(browser))

    usual = playing()
    assert len(usual) == 2
    *asked, later = sorted({f"test-0000{n}.mp4" for n in range(8)} - usual)[:3]
    assert playing("--show", *asked) == {*usual, *asked}
    assert playing("--show", later) == playing() == {*usual, *asked, later}

    def refusal(*flags):
        assert cli.main(["report", f"--workdir={workdir}", *flags]) == 1
        return capsys.readouterr().err

    assert "did you mean 'test-00003.mp4'" in refusal("--show", "test-00003")
    shutil.rmtree(workdir / "eval_swapped", ignore_errors=True)
    assert "holds no evaluation" in refusal("--swap-sentences")
    helpers.edit_json(workdir / "eval/metrics.json", lambda m: m["strict"]["all"].update(m_vIoU=99))
    assert "no longer score what they did" in refusal()


def test_the_time_of_evaluation_is_stored_and_never_guessed(run, tmp_path, capsys):
    folder = copy_of(run, tmp_path / "copy") / "eval"
    command, record = ["report", f"--workdir={folder.parent}"], folder / "report.json"

    def when(page):
        return re.findall("Evaluated on [^<]*", page.read_text())

    os.utime(folder / "metrics.json", (1e9, 1e9))
    assert cli.main(command) == 0
    assert when(folder / "report.html") == when(run / "eval/report.html") != []
    helpers.edit_json(record, lambda own: own.update(evaluated_at="2020-06-15T12:00:00+00:00"))
    assert cli.main(command) == 0 and "2020-06-1" in when(folder / "report.html")[0]
    helpers.edit_json(record, lambda own: own.update(evaluated_at="yesterday"))
    assert cli.main(command) == 1 and "Delete it" in capsys.readouterr().err
    record.unlink()  # As in a run of an earlier release.
    assert cli.main([*command, "--show=test-00001.mp4"]) == cli.main(command) == 0
    assert not when(folder / "report.html")


@pytest.mark.parametrize("caller", ["shell", "python"])
def test_a_rows_command_embeds_its_video_from_any_folder(
    run, shapes, tmp_path, browser, monkeypatch, caller
):
    workdir = shutil.copytree(run, tmp_path / "it's a run")
    source = shutil.copytree(shapes, tmp_path / "moved data")
    helpers.edit_json(workdir / "config.json", lambda own: own["data"].update(source="gone"))
    monkeypatch.setattr(document, "_NUM_EMBEDDED", 1)
    monkeypatch.chdir(tmp_path)
    if caller == "shell":
        flags = f"--workdir={workdir.name}", f"--config.data.source={source.name}"
        assert cli.main(["eval", *flags, "--swap-sentences"]) == 0
    else:
        config = settings.read(workdir / "config.json")
        config.data.source = source.name
        omnistvg_jax.evaluate(workdir.name, config, swap_sentences=True)
    browser.goto((workdir / "eval_swapped/report.html").as_uri())
    key = browser.locator(".row:not(:has(.has-video)) button").first.inner_text()
    program, *words = shlex.split(opened(browser, key).locator(".command").inner_text())
    monkeypatch.chdir(workdir)
    assert program == "omnistvg" and cli.main(words) == 0
    browser.reload()
    expect(opened(browser, key).locator("video")).to_be_visible()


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


def test_a_query_shows_every_scored_moment_and_both_saliencies_with_scales(tmp_path, browser):
    rated = np.array([5, 6]), np.array([[4, 4, 4], [0, 1, 2]])
    query = queries.Query(1, "a", "v", 100, np.array([[10, 14.0]]), *rated)
    windows = np.array([[n, n + 5, 1 - n / 20] for n in range(12)])
    answer = Grounding(moments=windows, saliency=np.linspace(-1.5, 7, 50))
    evaluation = Evaluation({"1": query}, {"1": answer}, {}, {}, "")
    found = moments.build_content(evaluation, document.ReportContext({}), 2)
    document.write(tmp_path / "a.html", "", [], found, {}, [])
    browser.goto((tmp_path / "a.html").as_uri())
    assert browser.locator(".timeline-row", has_text="rank").count() == 10
    expect(browser.locator(".details")).to_contain_text("the first 10 of 12 moments are scored")
    expect(browser.locator(".scale span")).to_have_text(["4", "0", "7", "-1.5"])
    places = "bars => bars.map(({ style }) => [style.left, style.width, style.height])"
    bars = browser.locator(".rating").evaluate_all(places)
    assert bars == [["10%", "2%", "100%"], ["12%", "2%", "25%"]]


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
