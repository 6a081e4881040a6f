"""The app's server. Gradio provides the login, the theme and the API for programs."""

import contextlib
import html
import logging
import os
import pathlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from omnistvg_jax.app import example, login
from omnistvg_jax.app.sessions import IDLE_SECONDS, TEMPLATES, SessionManager
from omnistvg_jax.core import limits, optional
from omnistvg_jax.core.errors import UserError

if TYPE_CHECKING:
    import gradio
else:
    gradio = optional.require("gradio", "The app")

from omnistvg_jax.app import routes  # Needs Starlette, which Gradio installs.

_log = logging.getLogger(__name__)
_ASSETS = pathlib.Path(__file__).parent


@contextlib.contextmanager
def serve(manager: SessionManager, host: str, port: int) -> Iterator[None]:
    """Serves the app on background threads until the `with` block ends."""
    credentials, stopped = login.credentials_for(host), threading.Event()
    page = TEMPLATES.get_template("page.html").render(
        example=example.SENTENCE, max_bytes=limits.UPLOAD_BYTES, has_folder=bool(manager.library)
    )
    app = gradio.Blocks(
        title="omnistvg", analytics_enabled=False, delete_cache=(3600, IDLE_SECONDS)
    )
    with app:
        _add_ground_api(manager)
        gradio.HTML(page)

    def expire_sessions() -> None:
        while not stopped.wait(1):
            manager.remove_expired(time.monotonic())

    threading.Thread(target=expire_sessions, daemon=True).start()
    example_video = example.draw(manager.scratch / "example.mp4")
    try:
        app.launch(
            server_name=host,
            server_port=port,
            auth=credentials,
            share=False,
            ssr_mode=False,
            quiet=True,
            prevent_thread_lock=True,
            max_file_size=limits.UPLOAD_BYTES,
            footer_links=[],
            theme=gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            css_paths=_ASSETS / "page.css",
            head=f"<script>{(_ASSETS / 'page.js').read_text()}</script>",
            app_kwargs={"routes": routes.build(manager, example_video)},
        )
        _log.info("Open %s", app.local_url)
        if credentials:
            variable = login.PASSWORD_VARIABLE
            password = f"in {variable}" if os.environ.get(variable) else credentials[1]
            _log.info("Log in as %s with the password %s", credentials[0], password)
        yield
    finally:
        stopped.set()
        manager.remove_expired(float("inf"))
        manager.worker.shutdown(cancel_futures=True)
        app.close(verbose=False)


def _add_ground_api(manager: SessionManager) -> None:
    """Adds the endpoint `/ground`, for programs that use `gradio_client`."""
    # Gradio runs one call at a time and copies its files, so all calls can use the same names.
    files = [str(manager.scratch / name) for name in ("result.mp4", "result.json", "mot.zip")]
    mp4_path, json_path, mot_path = files

    def ground(video: str | None, sentence: str) -> tuple[str, str, list[str]]:
        try:
            path = pathlib.Path(video) if video else None
            result = manager.worker.submit(manager.get("").ground, path, sentence).result()
            result.save_video(mp4_path)
        except UserError as error:
            raise gradio.Error(html.escape(str(error)), print_exception=False) from error
        result.save_json(json_path)
        result.save_mot(mot_path)
        return mp4_path, str(result), files

    with gradio.Row(visible=False):
        inputs = [gradio.File(label="Video"), gradio.Textbox(label="Sentence")]
        outputs = [gradio.Video(label="Result"), gradio.Textbox(label="Found")]
        outputs.append(gradio.File(label="Downloads", file_count="multiple"))
        gradio.Button().click(ground, inputs, outputs)
