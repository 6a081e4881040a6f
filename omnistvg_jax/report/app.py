"""A page that grounds sentences in uploaded videos."""

import html
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

from omnistvg_jax.core import limits, optional
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.inference.grounder import Grounder

_KEPT_SECONDS = 24 * 3600


def serve(load: Callable[[], Grounder], host: str, port: int) -> None:
    gradio = optional.require("gradio", "The app")
    with tempfile.TemporaryDirectory() as scratch:
        _page(gradio, load(), pathlib.Path(scratch)).launch(
            server_name=host,
            server_port=port,
            share=False,
            ssr_mode=False,
            max_file_size=limits.UPLOAD_BYTES,
            theme=gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        )


def _page(gradio: Any, grounder: Grounder, scratch: pathlib.Path) -> Any:
    def ground(video: str | None, sentence: str) -> tuple[str, str, list[str]]:
        """Calls come one at a time, and Gradio copies the files before the next."""
        clip, tubes, tracks = (scratch / name for name in ("result.mp4", "result.json", "mot.zip"))
        try:
            if not video:
                raise UserError("Upload a video first.")
            result = grounder.ground(video, sentence)
            result.save_video(clip)
        except UserError as error:
            message = str(error).replace(f"{pathlib.Path(video or '/').parent}{os.sep}", "")
            raise gradio.Error(html.escape(message), print_exception=False) from error
        result.save_json(tubes)
        result.save_mot(tracks)
        return str(clip), str(result), [str(clip), str(tubes), str(tracks)]

    with gradio.Blocks(
        title="omnistvg", analytics_enabled=False, delete_cache=(3600, _KEPT_SECONDS)
    ) as page:
        gradio.Markdown("# Ground a sentence in a video")
        with gradio.Row():
            with gradio.Column():
                # A file, since a browser cannot preview every video that FFmpeg reads.
                video = gradio.File(label="Video")
                sentence = gradio.Textbox(
                    label="Sentence", placeholder="A woman plays with two dogs"
                )
                button = gradio.Button("Ground", variant="primary")
            with gradio.Column():
                outputs = [
                    gradio.Video(label="Result", autoplay=True, loop=True),
                    gradio.Textbox(label="Found", lines=4),
                    gradio.File(label="Downloads", file_count="multiple"),
                ]
        gradio.on([button.click, sentence.submit], ground, [video, sentence], outputs)
    return page
