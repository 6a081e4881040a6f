"""The page's controls and its server, in Gradio."""

import contextlib
import html
import logging
import os
import pathlib
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from omnistvg_jax.app import example, login, shelves
from omnistvg_jax.app.desk import Desk
from omnistvg_jax.core import limits, optional
from omnistvg_jax.core.errors import UserError

if TYPE_CHECKING:
    import gradio
else:
    gradio = optional.require("gradio", "The app")

_log = logging.getLogger(__name__)
_KEPT_SECONDS = 24 * 3600
_HITS = 12
# No event waits for another, or is dropped: the desk says what is done, and when.
_AT_ONCE: dict[str, Any] = {
    "trigger_mode": "multiple",
    "concurrency_limit": None,
    "show_progress": "hidden",
    "api_visibility": "private",
}


@contextlib.contextmanager
def serving(desk: Desk, scratch: pathlib.Path, host: str, port: int) -> Iterator[None]:
    here, auth = pathlib.Path(__file__).parent, login.for_host(host)
    with gradio.Blocks(
        title="omnistvg", analytics_enabled=False, delete_cache=(3600, _KEPT_SECONDS)
    ) as page:
        _endpoint(desk, scratch)
        with gradio.Tab("Ground a video"):
            _grounding(desk, example.draw(scratch / "example.mp4"))
        if desk.folder:
            with gradio.Tab("Search the folder"):
                _searching(desk)

        def leave(request: gradio.Request) -> None:
            desk.leave(_tab(request))

        page.unload(leave)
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
            css_paths=here / "panel.css",
            head=f"<script>{(here / 'panel.js').read_text()}</script>",
            app_kwargs={"routes": [_files(desk)]},
        )
        _log.info("Open %s", page.local_url)
        if auth:
            is_own = os.environ.get(login.PASSWORD_VARIABLE)
            password = f"in {login.PASSWORD_VARIABLE}" if is_own else auth[1]
            _log.info("Log in as %s with the password %s", auth[0], password)
        yield
    finally:
        desk.close()
        page.close(verbose=False)


def _tab(request: gradio.Request) -> str:
    return str(request.session_hash)


def _grounding(desk: Desk, sample: pathlib.Path) -> None:
    with gradio.Row():
        with gradio.Column(scale=2):
            # A file, since a browser cannot preview every video that FFmpeg reads.
            video = gradio.File(label="Video", height=180)
            sentence = gradio.Textbox(
                label="Sentence, in English", placeholder="A woman plays with two dogs"
            )
            subject = gradio.Checkbox(label="Only the one best tube for its subject")
            with gradio.Row():
                start, stop = gradio.Button("Ground", variant="primary"), gradio.Button("Cancel")
            sampled = gradio.Button(f'Try an example: "{example.SENTENCE}"', size="md")
        with gradio.Column(scale=3):
            panel = gradio.HTML(elem_id="grounding", elem_classes="answer")

    async def ground(
        path: str | None, said: str, only: bool, request: gradio.Request
    ) -> AsyncIterator[str]:
        async for shown in desk.ground(_tab(request), path, said, only):
            yield shown

    async def cancel(request: gradio.Request) -> str:
        return desk.tab(_tab(request)).grounding.cancel()

    async def clear(request: gradio.Request) -> str:
        return desk.tab(_tab(request)).grounding.clear()

    asked = [video, sentence, subject]
    gradio.on([start.click, sentence.submit], ground, asked, panel, **_AT_ONCE)
    gradio.on([video.upload, video.clear], clear, None, panel, **_AT_ONCE)
    stop.click(cancel, None, panel, **_AT_ONCE)
    filled = sampled.click(lambda: (str(sample), example.SENTENCE), None, asked[:2], **_AT_ONCE)
    filled.then(ground, asked, panel, **_AT_ONCE)


def _searching(desk: Desk) -> None:
    sentence = gradio.Textbox(label="What to find, in English", placeholder="A person falls down")
    with gradio.Row():
        start, stop = gradio.Button("Search", variant="primary"), gradio.Button("Stop")
    panel = gradio.HTML(elem_id="searching", elem_classes="answer")

    async def search(said: str, request: gradio.Request) -> AsyncIterator[str]:
        async for shown in desk.search(_tab(request), said, _HITS):
            yield shown

    async def cancel(request: gradio.Request) -> str:
        return desk.tab(_tab(request)).searching.cancel()

    gradio.on([start.click, sentence.submit], search, sentence, panel, **_AT_ONCE)
    stop.click(cancel, None, panel, **_AT_ONCE)


def _files(desk: Desk) -> Any:
    from starlette import responses, routing  # It comes with Gradio.

    def send(request: Any) -> responses.Response:
        if not login.admits(request):
            return responses.PlainTextResponse("Log in first.", 401)
        try:
            path = desk.shelves.get(**request.path_params)
        except UserError as error:
            return responses.PlainTextResponse(str(error).encode(errors="replace"), 410)
        if not path:
            return responses.PlainTextResponse("This result is no longer kept.", 404)
        return responses.FileResponse(path)

    return routing.Route(shelves.ROUTE, send)


def _endpoint(desk: Desk, scratch: pathlib.Path) -> None:
    """`/ground`, for programs that use `gradio_client`."""

    def ground(video: str | None, sentence: str) -> tuple[str, str, list[str]]:
        """Calls come one at a time, and Gradio copies the files before the next."""
        clip, tubes, tracks = (scratch / name for name in ("result.mp4", "result.json", "mot.zip"))
        try:
            result = desk.worker.submit(desk.result, "", video, sentence).result()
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
