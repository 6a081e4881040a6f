"""`omnistvg app` as a process, with a trained model."""

import pathlib
import signal
import socket

import gradio_client
from playwright.sync_api import expect

from tests import helpers


def test_it_serves_a_browser_and_a_program_and_leaves_no_file(
    run, shapes, browser, tmp_path, monkeypatch
):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    port, video = helpers.free_port(), shapes / "videos/test-00000.mp4"
    app = helpers.spawn(["app", f"--workdir={run}", f"--port={port}"], fresh=True)

    def serving():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        helpers.wait_for(serving, app)
        browser.goto(address := f"http://127.0.0.1:{port}")
        helpers.upload(browser, video)
        browser.get_by_label("Sentence, in English").fill("the red square glows")
        browser.get_by_label("Box only the sentence's subject").check()
        browser.get_by_role("button", name="Find", exact=True).click()
        expect(browser.locator(".occurrences bdi")).to_have_count(1, timeout=120_000)
        browser.wait_for_function("document.querySelector('#grounding video').videoWidth == 480")

        client = gradio_client.Client(address, download_files=tmp_path, analytics_enabled=False)
        asked = {"video": gradio_client.handle_file(video), "sentence": "the red square glows"}
        _, text, files = client.predict(**asked, api_name="/ground")
        client.close()
        assert "Span: " in text
        assert [pathlib.Path(f).name for f in files] == ["result.mp4", "result.json", "mot.zip"]

        assert any(scratch.rglob("*.mp4"))
        app.send_signal(signal.SIGTERM)
        assert "Traceback" not in helpers.finish(app, status=143)[0]
        assert not [path for path in scratch.rglob("*") if path.is_file()]
    finally:
        app.kill()
