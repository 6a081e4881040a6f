"""The app's server. Gradio gives it its login, its theme and its endpoint for programs."""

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
from omnistvg_jax.app.sessions import KEPT_SECONDS, TEMPLATES, SessionManager
from omnistvg_jax.core import limits, optional
from omnistvg_jax.core.errors import UserError

if TYPE_CHECKING:
    import gradio
else:
    gradio = optional.require("gradio", "The app")

from omnistvg_jax.app import routes  # It needs what Gradio brings.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def serving(desk: SessionManager, scratch: pathlib.Path, host: str, port: int) -> Iterator[None]:
    here, auth, closed = pathlib.Path(__file__).parent, login.for_host(host), threading.Event()
    fields = {"example": example.SENTENCE, "most_bytes": limits.UPLOAD_BYTES}
    with gradio.Blocks(
        title="omnistvg", analytics_enabled=False, delete_cache=(3600, KEPT_SECONDS)
    ) as page:
        _endpoint(desk, scratch)
        gradio.HTML(
            TEMPLATES.get_template("page.html").render(fields, has_folder=bool(desk.folder))
        )

    def tidy() -> None:
        while not closed.wait(1):
            desk.forget(time.monotonic())

    threading.Thread(target=tidy, daemon=True).start()
    try:
        page.launch(
            server_name=host,
            server_port=port,
            auth=auth,
            share=False,
            ssr_mode=False,
            quiet=True,
            prevent_thread_lock=True,
            max_file_size=limits.UPLOAD_BYTES,
            footer_links=[],
            theme=gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            css_paths=here / "page.css",
            head=f"<script>{(here / 'page.js').read_text()}</script>",
            app_kwargs={"routes": routes.of(desk, example.draw(scratch / "example.mp4"))},
        )
        _log.info("Open %s", page.local_url)
        if auth:
            is_own = os.environ.get(login.PASSWORD_VARIABLE)
            password = f"in {login.PASSWORD_VARIABLE}" if is_own else auth[1]
            _log.info("Log in as %s with the password %s", auth[0], password)
        yield
    finally:
        closed.set()
        desk.close()
        page.close(verbose=False)


def _endpoint(desk: SessionManager, scratch: pathlib.Path) -> None:
    """`/ground`, for programs that use `gradio_client`."""

    def ground(video: str | None, sentence: str) -> tuple[str, str, list[str]]:
        """Calls come one at a time, and Gradio copies the files before the next."""
        clip, tubes, tracks = (scratch / name for name in ("result.mp4", "result.json", "mot.zip"))
        try:
            path = pathlib.Path(video) if video else None
            result = desk.worker.submit(desk.result, desk.tab(""), path, sentence).result()
            result.save_video(clip)
        except UserError as error:
            raise gradio.Error(html.escape(str(error)), print_exception=False) from error
        result.save_json(tubes)
        result.save_mot(tracks)
        return str(clip), str(result), [str(clip), str(tubes), str(tracks)]

    with gradio.Row(visible=False):
        asked = [gradio.File(label="Video"), gradio.Textbox(label="Sentence")]
        given = [gradio.Video(label="Result"), gradio.Textbox(label="Found")]
        given.append(gradio.File(label="Downloads", file_count="multiple"))
        gradio.Button().click(ground, asked, given)
