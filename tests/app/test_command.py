"""`omnistvg app`, with a trained model."""

import contextlib
import pathlib
import signal
import tempfile

import gradio_client

from omnistvg_jax import cli
from omnistvg_jax.app import server
from tests import helpers


def test_it_serves_a_program_and_leaves_no_file_after_sigterm(run, shapes, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")  # The command sets it; this restores it afterwards.
    port, serve = helpers.free_port(), server.serve

    @contextlib.contextmanager
    def serve_one_client(*arguments):
        with serve(*arguments):
            url = f"http://127.0.0.1:{port}"
            client = gradio_client.Client(url, download_files=tmp_path, analytics_enabled=False)
            video = gradio_client.handle_file(shapes / "videos/test-00000.mp4")
            _, text, files = client.predict(
                video=video, sentence="the red square glows", api_name="/ground"
            )
            client.close()
            assert "Span: " in text
            assert [pathlib.Path(f).name for f in files] == ["result.mp4", "result.json", "mot.zip"]
            assert any(scratch.rglob("test-00000.mp4"))
            signal.raise_signal(signal.SIGTERM)
            yield

    monkeypatch.setattr(server, "serve", serve_one_client)
    assert cli.main(["app", f"--workdir={run}", f"--port={port}"]) == 143
    assert not [path for path in scratch.rglob("*") if path.is_file()]
