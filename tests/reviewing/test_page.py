"""The page of a review, in a browser."""

import shutil

from playwright.sync_api import expect

from omnistvg_jax import Library, review
from omnistvg_jax.formats import annotations
from omnistvg_jax.media.video import Video
from omnistvg_jax.reviewing import page as pages
from tests import videos

SENTENCE = "[a red square] </script><img src=x>"


def test_a_reviewer_plays_events_and_saves_decisions(folder, tmp_path, browser):
    done = review(Library(folder, verifier="painted"), SENTENCE, tmp_path / "out")
    browser.goto(shutil.copy(done.page, tmp_path / "sent.html").as_uri())
    rows, listed = browser.locator("#events .row"), browser.locator("#videos tbody tr")
    assert rows.first.locator("td").all_inner_texts()[1:5] == [
        SENTENCE,
        "0:00:40",
        "0:00:45",
        "yes",
    ]
    assert rows.first.locator("img").evaluate("image => image.naturalWidth") == 128
    expect(listed.nth(0)).to_contain_text("=day<b>.mp4Checked all 0:00:04, and found no event.")
    expect(listed.nth(1)).to_contain_text("Not checked: broken.mp4 cannot be read")

    browser.wait_for_function("document.querySelector('video').currentTime > 0")
    browser.get_by_label("Frame").fill("12")
    expect(browser.locator(".position")).to_have_text("40.25 s, frame 161")
    listed.nth(2).locator(".predicted").last.click()
    expect(browser.locator(".details").last).to_contain_text("From 0:01:14 to 0:01:18")

    expect(browser.get_by_text("Save the decisions")).to_be_disabled()
    for row, label in (0, "Reject"), (0, "Accept"), (1, "Reject"), (1, "Reject"):
        rows.nth(row).get_by_text(label).click()
    browser.reload()
    expect(browser.locator(".decided")).to_have_text("1 accepted, 0 rejected, 1 to decide")
    rows.nth(1).get_by_text("Reject").click()
    with browser.expect_download() as download:
        browser.get_by_text("Save the decisions").click()
    true, absent = annotations.read_annotations(download.value.path()).values()

    assert (true.video, true.segment, true.start, true.end) == (
        "room 1/night.mp4",
        (152, 184),
        9,
        25,
    )
    [frame] = Video.open(folder / true.video, segment=true.segment).frames([true.start + 1])
    [tube] = true.tubes
    assert abs(tube.boxes_xyxy[1] - videos.red_box(frame)).max() <= 2 and not true.warnings
    assert (true.caption.split()[tube.position_id], true.num_frames) == ("square", 32)
    assert (absent.segment, absent.start, absent.end, absent.tubes) == ((288, 316), 0, 0, ())


def test_events_beyond_the_pages_size_play_from_their_clips(folder, tmp_path, browser, monkeypatch):
    monkeypatch.setattr(pages, "_EMBEDDED_BYTES", 0)
    library = Library(folder, verifier="painted")
    browser.goto(review(library, "a blue square", tmp_path / "out").page.as_uri())
    browser.wait_for_function("document.querySelector('video').duration == 4")
    shutil.rmtree(tmp_path / "out/clips")
    browser.reload()
    expect(browser.get_by_text("plays only if the folder of clips")).to_be_visible()

    browser.goto(review(library, "a green square", tmp_path / "out").page.as_uri())
    expect(browser.get_by_text("and found no event")).to_have_count(2)
