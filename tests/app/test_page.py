"""The app in a browser, with an engine whose pace and answers the tests set."""

import contextlib
import http.client
import pathlib
import threading
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from omnistvg_jax.app import login, page, views
from omnistvg_jax.app import sessions as desks
from omnistvg_jax.app.sessions import SessionManager
from omnistvg_jax.formats.grounding import Grounding, Occurrence, Tube
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.media import mp4, sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import Engine
from omnistvg_jax.pretrained import scorer
from tests import helpers, videos

MARKUP = "<img src=x> & ${alert(1)} {{value}}"


class Scripted(Engine):
    """It finds two of the second word, twice, and no cat. A closed `gate` holds its third frame."""

    NAME = "Scripted."

    def __init__(self):
        self.gate, self.watched, self.finished = threading.Event(), [], []
        self.gate.set()

    def identity(self):
        return None

    def check_sentence(self, sentence, wanted):
        pass

    def encode_video(self, video, most):
        def keep(frames):
            for number, _ in enumerate(frames):
                assert number < 2 or self.gate.wait(60)
                yield number

        self.watched.append(video.path.name)
        seen = sampling.sample(video, sampling.uniform_sampler(10, 8), keep, label="Detecting")
        self.finished.append(video.path.name)
        return seen

    def build_query(self, watched, sentence, wanted):
        return sentence

    def decode(self, sentence, passes, wanted):
        def occurrence(start, score):
            tube = Tube(
                1, start, np.tile([8.0, 2, 20, 14], (10, 1)), phrase="two dogs", score=score
            )
            return Occurrence(start, start + 10, score, (tube, tube))

        found = [] if sentence == "a cat" else [occurrence(0, 0.9), occurrence(20, 0.4)]
        notes = ("Read as: so.", *['Not found: "a cat".'] * ("cat" in sentence))
        return Grounding(sentence, notes=notes).with_occurrences(found)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    for name, red in (("park.mp4", 0), ("footage/<b>&.mp4", 250), ("secret.mp4", 255)):
        (folder / name).parent.mkdir(exist_ok=True)
        videos.write(folder / name, [np.full((32, 64, 3), (red, 0, 0), np.uint8)] * 40)
    (folder / "footage/link.mp4").symlink_to(folder / "secret.mp4")
    (folder / "footage/cut.mp4").write_text("no video")
    (folder / "notes.mp4").write_text("no video")
    with (folder / "portrait.mp4").open("wb") as file:
        mp4.write(file, np.zeros((40, 640, 180, 3), np.uint8), 10)
    return folder


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    scratch, port = tmp_path_factory.mktemp("scratch"), helpers.free_port()
    desk = SessionManager(
        Runner(engine := Scripted()), views.ServedLibrary(files / "footage"), scratch
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scorer, "Scorer", helpers.Redness)
        patch.setenv("GRADIO_TEMP_DIR", str(scratch / "uploads"))
        with page.serving(desk, scratch, "127.0.0.1", port):
            yield engine, port, desk


@pytest.fixture
def engine(server):
    server[0].__init__()
    yield server[0]
    server[0].gate.set()


@pytest.fixture
def tab(server, files, browser, engine):
    def open_tab(name="", page=browser):
        page.goto(f"http://127.0.0.1:{server[1]}")
        if name:
            helpers.upload(page, files / name)
        return page

    return open_tab


@contextlib.contextmanager
def another(browser):
    with browser.context.browser.new_page() as other:
        yield other


def ask(page, sentence):
    page.get_by_label("Sentence, in English").fill(sentence)
    page.get_by_role("button", name="Find", exact=True).click()
    return page.locator("#grounding")


def test_a_result_is_explained_played_and_downloaded_until_another_video_comes(tab, files):
    panel = ask(page := tab("park.mp4"), "two dogs and a cat")
    expect(panel.get_by_role("alert")).to_have_text('Not found: "a cat".')
    expect(panel).to_contain_text("Read as: so.")
    assert panel.locator("bdi").all_inner_texts()[:2] == ["two dogs (dog 1)", "two dogs (dog 2)"]
    panel.get_by_role("button", name="2.00 to 3.00 s").click()
    page.wait_for_function(
        "(v = document.querySelector('#grounding video')).paused && v.currentTime > 2.9 && !v.ended"
    )

    saved = {}
    for item in panel.locator("ul li").all():
        assert len(item.locator(".hint").inner_text()) > 20
        with page.expect_download() as download:
            item.locator("a").click()
        saved[download.value.suggested_filename] = pathlib.Path(download.value.path())
    endings = "_boxes.mp4", "_clip.mp4", "_clip.2.mp4", ".csv", ".json", "_coco.zip", "_mot.zip"
    assert list(saved) == [f"park{ending}" for ending in endings]
    assert Video.open(saved["park_clip.mp4"]).num_frames == 10
    assert "annotations.json" in zipfile.ZipFile(saved["park_coco.zip"]).namelist()
    assert len(saved["park.csv"].read_text().splitlines()) == 41

    expect(ask(page, "a cat").locator("a")).to_have_text(["park_boxes.mp4", "park.json"])
    helpers.upload(page, files / "portrait.mp4")
    expect(panel).to_have_text("")
    ask(page, "two dogs")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_function("document.querySelector('#grounding video')?.videoHeight > 600")
        assert panel.locator("video").bounding_box()["height"] < 700
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_work_shows_its_progress_and_is_cancelled_or_replaced(tab, engine):
    engine.gate.clear()
    panel = ask(page := tab("park.mp4"), "first dogs")
    expect(panel).to_have_text("Step 1. Detecting: 2 of 8")
    page.get_by_role("button", name="Cancel").click()
    expect(panel).to_have_text("Cancelled.")
    expect(ask(page, "second dogs")).to_have_text("Starting")
    with page.expect_response("**/tab/ask"):
        ask(page, "third dogs")
    engine.gate.set()
    expect(panel.locator("h2")).to_have_text("third dogs in park.mp4")
    assert engine.finished == ["park.mp4"] and len(engine.watched) > 1


def test_tabs_keep_their_own_features_and_a_closed_one_holds_nobody_up(
    tab, engine, server, monkeypatch
):
    monkeypatch.setattr(desks, "RELOAD_SECONDS", 0)
    expect(ask(first := tab("park.mp4"), "two dogs")).to_contain_text("Downloads")
    with another(first) as second:
        expect(ask(tab("secret.mp4", second), "red dogs")).to_contain_text("Downloads")
        expect(ask(first, "more dogs").locator("h2")).to_have_text("more dogs in park.mp4")
        expect(second.locator("#grounding h2")).to_have_text("red dogs in secret.mp4")
        assert engine.watched == ["park.mp4", "secret.mp4"]
        engine.gate.clear()
        expect(ask(tab("portrait.mp4", second), "two dogs")).to_contain_text("2 of 8")
        *_, job = (own.panels["grounding"].job for own in server[2]._tabs.values())
        expect(ask(first, "last dogs")).to_contain_text("Waiting")
        second.goto("about:blank")
    for _ in range(200):
        if job.is_cancelled:
            break
        first.wait_for_timeout(100)
    engine.gate.set()
    expect(first.locator("#grounding h2")).to_have_text("last dogs in park.mp4")
    assert "portrait.mp4" not in engine.finished


def test_a_request_made_during_an_upload_runs_when_that_ends(tab, files):
    held = []
    (page := tab()).route("**/upload?*", lambda route: held.append(route))
    with page.expect_request("**/upload?*"):
        page.locator("#app input[type=file]").set_input_files(files / "park.mp4")
    expect(panel := ask(page, "two dogs")).to_have_text("Waiting for the upload to end")
    page.wait_for_timeout(500)
    with page.expect_request("**/upload?*"):
        held[0].abort()  # It is sent again.
    page.wait_for_timeout(200)
    held[1].continue_()
    expect(panel.locator("h2")).to_have_text("two dogs in park.mp4")


def test_work_and_its_result_outlast_a_lost_connection_and_a_reload(tab, engine):
    engine.gate.clear()
    expect(panel := ask(page := tab("park.mp4"), "two dogs")).to_contain_text("2 of 8")
    page.context.set_offline(True)
    expect(page.locator("#connection")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_be_hidden()
    page.reload()
    expect(panel).to_contain_text("2 of 8")
    engine.gate.set()
    expect(panel.locator("h2")).to_have_text("two dogs in park.mp4")
    page.reload()
    expect(page.get_by_label("Sentence, in English")).to_have_value("two dogs")
    with page.expect_download() as download:
        panel.get_by_role("link", name="park.csv").click()
    assert download.value.failure() is None and engine.watched == ["park.mp4"]


def test_seven_tabs_load_and_a_waiting_one_cancels_at_once(server, engine, browser):
    engine.gate.clear()
    with browser.context.browser.new_context() as context:
        for _ in range(7):
            (page := context.new_page()).goto(f"http://127.0.0.1:{server[1]}")
            page.get_by_role("button", name="Try an example").click()
            expect(page.locator("#grounding progress")).to_be_visible()
        for page in reversed(context.pages):
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#grounding")).to_have_text("Cancelled.")


def test_errors_stay_in_plain_words_and_users_text_stays_text(tab, files, tmp_path):
    alert = ask(page := tab(), "two dogs").get_by_role("alert")
    expect(alert).to_have_text("Upload a video first.")
    helpers.upload(page, files / "notes.mp4")
    ask(page, " ")
    expect(alert).to_have_text("The sentence is empty.")
    ask(page, "two dogs")
    expect(alert).to_have_text("notes.mp4 cannot be read: it is not a video, or it is damaged.")
    (named := tmp_path / "<img src=x>.mp4").write_bytes((files / "park.mp4").read_bytes())
    helpers.upload(page, named)
    panel = ask(page, sentence := f"两 只狗 {MARKUP}")
    expect(panel.locator("h2")).to_contain_text(sentence)
    expect(panel).to_contain_text("Only English is understood.")
    assert not page.locator("img[src=x]").count()


def test_the_example_is_one_click(tab):
    (page := tab()).get_by_role("button", name="Try an example").click()
    expect(page.locator("#grounding h2")).to_have_text("the red circle that moves in example.mp4")


def test_a_folder_is_searched_and_nothing_outside_it_is_served(tab, files, server):
    (page := tab()).get_by_role("tab", name="Search the folder").click()
    page.get_by_label("What to find").fill(MARKUP)
    page.get_by_role("button", name="Search", exact=True).click()
    panel = page.locator("#searching")
    expect(panel.locator("b")).to_have_text(["<b>&.mp4"])
    expect(panel.locator("h2")).to_have_text(MARKUP)
    expect(panel.locator("details")).to_contain_text("cut.mp4 cannot be read")
    panel.locator("video").click()
    page.wait_for_function(
        "(v = document.querySelector('.hits video')).currentTime && v.duration == 4"
    )

    def status(address):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server[1])) as connection:
            connection.request("GET", f"/{address}")
            return connection.getresponse().status

    picture = panel.locator("video").get_attribute("poster")
    assert status(picture) == 200
    shelf = picture.rpartition("/")[0]
    for name in ("link.mp4", "..%2F..%2Fsecret.mp4", "0.jpg"):
        assert status(f"{shelf}/{name}") == 404
    assert status(f"gradio_api/file={files / 'secret.mp4'}") == 403


def test_a_hit_whose_video_has_changed_says_so(tab, files):
    (page := tab()).get_by_role("tab", name="Search the folder").click()
    page.get_by_label("What to find").fill("red")
    page.get_by_role("button", name="Search", exact=True).click()
    (link := page.get_by_role("link", name="clip")).wait_for()
    (files / "footage/<b>&.mp4").touch()
    for control in (link, page.locator(".hits button")):
        control.click()
        expect(page.locator(".hits").get_by_role("alert")).to_contain_text("changed or moved")


@pytest.mark.parametrize(
    ("host", "is_open"),
    [("127.0.0.1", True), ("localhost", True), ("::1", True), ("0.0.0.0", False), ("", False)],
)
def test_only_a_loopback_address_needs_no_login(host, is_open):
    first, second = login.for_host(host), login.for_host(host)
    assert (first is None) == is_open and (is_open or first != second)


def test_with_a_login_nothing_is_served_without_it(files, tmp_path, monkeypatch, browser):
    port, desk = helpers.free_port(), SessionManager(Runner(Scripted()), None, tmp_path)
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    monkeypatch.setenv("OMNISTVG_PASSWORD", "a secret")

    def status(method, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, "{}", {"Content-Type": "application/json"})
            return connection.getresponse().status

    with page.serving(desk, tmp_path, "127.0.0.1", port):
        browser.goto(f"http://127.0.0.1:{port}")
        browser.locator("input[type=text]").fill("omnistvg")
        browser.locator("input[type=password]").fill("a secret")
        browser.get_by_role("button", name="Login").click()
        helpers.upload(browser, files / "park.mp4")
        source = ask(browser, "two dogs").locator("video").get_attribute("src")
        browser.wait_for_function("document.querySelector('#grounding video').videoWidth > 0")
        assert status("GET", "/" + source.lstrip("./")) == status("POST", "/tab/state") == 401
        assert status("GET", "/config") == 401
        assert (
            status("POST", "/gradio_api/upload") == status("POST", "/gradio_api/queue/join") == 401
        )
