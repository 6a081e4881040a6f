"""The app in a browser, with an engine whose pace and answers the tests set."""

import contextlib
import http.client
import json
import pathlib
import threading
import time
import types
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from omnistvg_jax.app import login, server, sessions, views
from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.media import mp4, sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import Engine
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.pretrained import scorer
from tests import footage, helpers, painted, videos

MARKUP = "<img src=x> & ${alert(1)} {{value}}"


class ScriptedEngine(Engine):
    """Finds two dogs twice, and never a cat. While `gate` is clear, it waits at the third frame."""

    NAME = "Scripted."

    def __init__(self):
        self.gate, self.encoded, self.finished = threading.Event(), [], []
        self.gate.set()

    def identity(self):
        return None

    def check_sentence(self, sentence, options):
        pass

    def encode_video(self, video, max_frames):
        def keep(frames):
            for number, _ in enumerate(frames):
                assert number < 2 or self.gate.wait(60)
                yield number

        self.encoded.append(video.path.name)
        seen = sampling.sample(video, sampling.uniform_sampler(10, 8), keep, label="Detecting")
        self.finished.append(video.path.name)
        return seen

    def predict(self, encoded, sentence, options):
        def occurrence(start, score):
            tube = Tube(
                1, start, np.tile([8.0, 2, 20, 14], (10, 1)), phrase="two dogs", score=score
            )
            return FrameOccurrence(
                start, start + 10, score, (tube,) if options.subject else (tube, tube)
            )

        found = [] if sentence == "a cat" else [occurrence(0, 0.9), occurrence(20, 0.4)]
        notes = ("Read as: so.", *['Not found: "a cat".'] * ("cat" in sentence))
        return Grounding(sentence, notes=notes).with_occurrences(found)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    for name, red in (("park.mp4", 0), ("library/<b>&.mp4", 250), ("secret.mp4", 255)):
        (folder / name).parent.mkdir(exist_ok=True)
        videos.write(folder / name, [np.full((32, 64, 3), (red, 0, 0), np.uint8)] * 40)
    (folder / "library/link.mp4").symlink_to(folder / "secret.mp4")
    (folder / "library/cut.mp4").write_text("no video")
    (folder / "notes.mp4").write_text("no video")
    with (folder / "portrait.mp4").open("wb") as file:
        mp4.write(file, np.zeros((30, 640, 180, 3), np.uint8), 10)
    return folder


@pytest.fixture(scope="module")
def app(files, tmp_path_factory):
    scratch, port, engine = (
        tmp_path_factory.mktemp("scratch"),
        helpers.free_port(),
        ScriptedEngine(),
    )
    library = views.ServedLibrary(files / "library", verifier="none")
    manager = sessions.SessionManager(Runner(engine), library, scratch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scorer, "Scorer", helpers.Redness)
        patch.setenv("GRADIO_TEMP_DIR", str(scratch / "uploads"))
        with server.serve(manager, "127.0.0.1", port):
            yield types.SimpleNamespace(engine=engine, port=port, url=f"http://127.0.0.1:{port}")


@pytest.fixture
def engine(app):
    app.engine.__init__()
    yield app.engine
    app.engine.gate.set()


@pytest.fixture
def page(app, browser, engine):
    browser.goto(app.url)
    return browser


def request(port, method, path, body=b"{}", headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers or {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


class Client:
    """Makes the requests of one browser tab."""

    def __init__(self, app, name):
        self._port, self._headers = app.port, {"X-Session": name.ljust(16, "-")}

    def post(self, action, body=b"{}"):
        status, content = request(self._port, "POST", f"/session/{action}", body, self._headers)
        assert status == 200
        return content

    def upload(self, path):
        self.post(f"upload?name={path.name}", path.read_bytes())

    def submit(self, sentence):
        self.post("submit", json.dumps({"panel": "grounding", "sentence": sentence}))

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in (html := json.loads(self.post("state"))["panels"]["grounding"]):
            assert time.monotonic() < deadline, html
            time.sleep(0.02)


def submit(page, sentence):
    page.get_by_label("Sentence, in English").fill(sentence)
    page.get_by_role("button", name="Find", exact=True).click()
    return page.locator("#grounding")


def test_a_result_is_explained_played_and_downloaded_until_another_video_comes(page, files):
    expect(submit(page, "two dogs").get_by_role("alert")).to_have_text("Upload a video first.")
    helpers.upload(page, files / "park.mp4")
    panel = submit(page, "two dogs and a cat")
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
    assert Video.open(saved["park_clip.mp4"]).num_frames == 10 + 30
    assert "annotations.json" in zipfile.ZipFile(saved["park_coco.zip"]).namelist()
    assert len(saved["park.csv"].read_text().splitlines()) == 41

    expect(submit(page, "a cat").locator("a")).to_have_text(["park_boxes.mp4", "park.json"])
    page.get_by_label("Box only the sentence's subject").check()
    expect(submit(page, "two dogs").locator("bdi")).to_have_text(["two dogs"] * 2)
    helpers.upload(page, files / "portrait.mp4")
    expect(panel).to_have_text("")
    submit(page, "two dogs")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_function("document.querySelector('#grounding video')?.videoHeight > 600")
        assert panel.locator("video").bounding_box()["height"] < 700
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_new_request_replaces_the_last_and_errors_name_no_server_path(app, engine, files):
    engine.gate.clear()
    (client := Client(app, "replacing")).upload(files / "park.mp4")
    client.submit("first dogs")
    client.wait_for("Step 1. Detecting: 2 of 8")
    client.submit("second dogs")
    client.wait_for("Starting")
    client.submit("third dogs")
    engine.gate.set()
    client.wait_for("third dogs")
    assert engine.encoded == ["park.mp4"] * 2 and engine.finished == ["park.mp4"]

    client.upload(files / "notes.mp4")
    client.submit(" ")
    client.wait_for(">The sentence is empty.<")
    client.submit("two dogs")
    client.wait_for(">notes.mp4 cannot be read: it is not a video, or it is damaged.<")


def test_each_session_keeps_its_own_video_and_features(app, engine, files):
    clients = {name: Client(app, name) for name in ("park.mp4", "secret.mp4")}
    for name, client in clients.items():
        client.upload(files / name)
    for sentence in ("two dogs", "more dogs"):
        for name, client in clients.items():
            client.submit(sentence)
            client.wait_for(f'{sentence} <span class="hint">in {name}')
    assert engine.encoded == list(clients)


def test_work_outlasts_a_slow_upload_a_lost_connection_and_a_reload(page, engine, files):
    engine.gate.clear()
    held = []
    page.route("**/upload?*", lambda route: held.append(route))
    with page.expect_request("**/upload?*"):
        page.locator("#app input[type=file]").set_input_files(files / "park.mp4")
    expect(panel := submit(page, "two dogs")).to_have_text("Waiting for the upload to end")
    page.wait_for_timeout(500)
    with page.expect_request("**/upload?*"):
        held[0].abort()  # The page sends it again.
    page.wait_for_timeout(200)
    held[1].continue_()
    expect(panel).to_have_text("Step 1. Detecting: 2 of 8")

    page.context.set_offline(True)
    expect(page.locator("#connection")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_be_hidden()
    page.reload()
    expect(panel).to_contain_text("2 of 8")
    expect(page.get_by_label("Sentence, in English")).to_have_value("two dogs")
    engine.gate.set()
    expect(panel.locator("h2")).to_have_text("two dogs in park.mp4")
    with page.expect_download() as download:
        panel.get_by_role("link", name="park.csv").click()
    assert download.value.failure() is None and engine.encoded == ["park.mp4"]


def test_markup_stays_text_and_cancelling_or_leaving_stops_the_work(
    page, app, engine, files, tmp_path, monkeypatch
):
    (named := tmp_path / "<img src=x>.mp4").write_bytes((files / "park.mp4").read_bytes())
    helpers.upload(page, named)
    panel = submit(page, sentence := f"两 只狗 {MARKUP}")
    expect(panel.locator("h2")).to_contain_text(sentence)
    expect(panel).to_contain_text("Only English is understood.")
    assert not page.locator("img[src=x]").count()

    engine.gate.clear()
    page.get_by_role("button", name="Try an example").click()
    expect(panel).to_contain_text("2 of 8")
    page.get_by_role("button", name="Cancel").click()
    expect(panel).to_have_text("Cancelled.")
    expect(page.get_by_label("Sentence, in English")).to_have_value("the red circle that moves")
    expect(submit(page, "two dogs")).to_have_text("Starting")

    (other := Client(app, "waiting")).upload(files / "park.mp4")
    other.submit("last dogs")
    other.wait_for("Waiting for another request")
    monkeypatch.setattr(sessions, "RELOAD_SECONDS", 0)
    helpers.spy(monkeypatch, sessions.BackgroundJob, "cancel", cancelled := [])
    page.goto("about:blank")
    for _ in range(200):
        if not cancelled:
            page.wait_for_timeout(100)
    engine.gate.set()
    other.wait_for("last dogs")
    assert "example.mp4" in engine.encoded and "example.mp4" not in engine.finished


@pytest.mark.slow
def test_more_tabs_than_a_browsers_six_connections_load_and_cancel(app, engine, browser):
    engine.gate.clear()
    with browser.context.browser.new_context() as context:
        for _ in range(7):
            (page := context.new_page()).goto(app.url)
            page.get_by_role("button", name="Try an example").click()
            expect(page.locator("#grounding progress")).to_be_visible()
        for page in reversed(context.pages):
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#grounding")).to_have_text("Cancelled.")


def test_a_folder_is_searched_and_only_its_unchanged_videos_are_served(page, files, app):
    page.get_by_role("tab", name="Search the folder").click()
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

    thumbnail = panel.locator("video").get_attribute("poster")
    assert request(app.port, "GET", f"/{thumbnail}")[0] == 200
    for name in ("link.mp4", "..%2F..%2Fsecret.mp4", "0.jpg"):
        assert request(app.port, "GET", f"/{thumbnail.rpartition('/')[0]}/{name}")[0] == 404
    assert request(app.port, "GET", f"/gradio_api/file={files / 'secret.mp4'}")[0] == 403

    page.get_by_label("What to find").fill("red")
    page.get_by_role("button", name="Search", exact=True).click()
    expect(panel.locator("h2")).to_have_text("red")
    (files / "library/<b>&.mp4").touch()
    for control in (page.get_by_role("link", name="clip"), page.locator(".hits button")):
        control.click()
        expect(page.locator(".hits").get_by_role("alert")).to_contain_text("changed or moved")


@pytest.mark.parametrize(
    ("host", "is_open"),
    [("127.0.0.1", True), ("localhost", True), ("::1", True), ("0.0.0.0", False), ("", False)],
)
def test_only_a_loopback_address_needs_no_login(host, is_open):
    first, second = login.credentials_for(host), login.credentials_for(host)
    assert (first is None) == is_open and (is_open or first != second)


def test_with_a_login_nothing_is_served_without_it(files, tmp_path, monkeypatch, browser):
    port = helpers.free_port()
    manager = sessions.SessionManager(Runner(ScriptedEngine()), None, tmp_path)
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    monkeypatch.setenv("OMNISTVG_PASSWORD", "a secret")
    with server.serve(manager, "127.0.0.1", port):
        browser.goto(f"http://127.0.0.1:{port}")
        browser.locator("input[type=text]").fill("omnistvg")
        browser.locator("input[type=password]").fill("a secret")
        browser.get_by_role("button", name="Login").click()
        helpers.upload(browser, files / "park.mp4")
        source = submit(browser, "two dogs").locator("video").get_attribute("src")
        browser.wait_for_function("document.querySelector('#grounding video').videoWidth > 0")
        for path in ("/" + source.lstrip("./"), "/config"):
            assert request(port, "GET", path)[0] == 401
        for path in ("/session/state", "/gradio_api/upload", "/gradio_api/queue/join"):
            assert request(port, "POST", path)[0] == 401


def click_in_picture(page, seconds, x, y):
    """Clicks at a pixel of the 64 x 32 video, which is painted 480 wide above its caption."""
    video = page.locator("#grounding video")
    page.wait_for_function("document.querySelector('#grounding video')?.readyState >= 2")
    place = video.evaluate(
        """(v, [t, x, y]) => {
            v.currentTime = t;
            const scale = Math.min(v.clientWidth / v.videoWidth, v.clientHeight / v.videoHeight);
            return {x: (x - v.videoWidth / 2) * scale + v.clientWidth / 2,
                    y: (y - v.videoHeight / 2) * scale + v.clientHeight / 2};
        }""",
        [seconds, x * 7.5, y * 7.5],
    )
    video.click(position=place)


def downloaded_tubes(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="squares.json").click()
    return json.loads(download.value.path().read_text())["squares.mp4"]["bbox"]


@pytest.fixture
def squares(page, tmp_path, monkeypatch):
    """A red square that stands where the engine's tubes are, and a blue one that moves."""
    painted.install_segmenter(monkeypatch)
    frames = [videos.picture() for _ in range(40)]
    for number, frame in enumerate(frames):
        frame[18:30, number : number + 12] = 30, 30, 220
    helpers.upload(page, videos.write(tmp_path / "squares.mp4", frames, crf="0"))


def test_masks_are_offered_and_a_click_replaces_a_wrong_object(page, squares):
    page.get_by_label("a mask on every frame").check()
    page.get_by_label("only the sentence's subject").check()
    panel = submit(page, "two dogs")
    expect(panel.get_by_role("link", name="squares_masks.zip")).to_be_visible()
    assert downloaded_tubes(page)[0]["bbox"][5] == pytest.approx([8, 2, 20, 14], abs=1)
    panel.get_by_label("A click in the picture").select_option(index=1)
    click_in_picture(page, 0.55, 50, 8)
    expect(panel.get_by_role("alert")).to_contain_text("No object was found")
    panel.get_by_label("A click in the picture").select_option(index=1)
    click_in_picture(page, 0.55, 11, 24)
    expect(panel.get_by_text("score 1.00")).to_be_visible()
    [tube] = downloaded_tubes(page)
    assert tube["temp"] == [0, 10] and tube["bbox"][8] == pytest.approx([8, 18, 20, 30], abs=1)


def test_objects_are_labelled_by_clicks_alone(page, squares, engine):
    page.get_by_label("Sentence, in English").fill("a cat watches a dog")
    page.get_by_role("button", name="Label by clicking").click()
    click_in_picture(page, 0, 14, 8)
    expect(page.locator(".occurrences")).to_contain_text("a cat")
    page.get_by_label("A click in the picture").select_option(label="adds: dog")
    click_in_picture(page, 3.05, 36, 24)
    expect(page.locator(".occurrences")).to_contain_text("a dog")
    cat, dog = downloaded_tubes(page)
    assert (cat["position_id"], dog["position_id"], dog["temp"]) == (1, 4, [0, 40])
    assert dog["bbox"][2] == pytest.approx([2, 18, 14, 30], abs=1) and not engine.encoded


def test_the_folder_is_reviewed_without_what_lies_outside_it(page, monkeypatch):
    engine = ZeroShot(2, painted.Detector(""), footage.Scorer(""), painted.Verifier(""))
    monkeypatch.setattr(ZeroShot, "identity", lambda _: "painted")
    monkeypatch.setattr(views.ServedLibrary, "_engine", engine)
    page.get_by_role("tab", name="Review the folder").click()
    page.get_by_label("The events to list").fill("a red square\n\na blue square")
    page.get_by_role("button", name="List every event").click()
    expect(page.locator("#reviewing")).to_contain_text("Skipped: 2. Events: 1,")
    with page.expect_download() as download:
        page.get_by_role("link", name="review.zip").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert "It is a link to somewhere outside" in archive.read("videos.csv").decode()
        assert sum(name.endswith(".mp4") for name in archive.namelist()) == 1
    page.goto(page.get_by_role("link", name="Open the review").evaluate("link => link.href"))
    expect(page.locator("#events .row")).to_contain_text("<b>&.mp4")
    clip = page.get_by_role("link", name="The clip").evaluate("link => link.href")
    assert page.evaluate("url => fetch(url).then((reply) => reply.status)", clip) == 200
