"""The server's state for each browser tab: its video, its requests and their results."""

import concurrent.futures
import dataclasses
import os
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jinja2

from omnistvg_jax.app import clicks, views
from omnistvg_jax.app.jobs import BackgroundJob
from omnistvg_jax.app.result_store import ResultFiles, ResultStore
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.inference import feature_cache, labelling
from omnistvg_jax.inference.grounder import Grounder
from omnistvg_jax.inference.result import Result
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.masks.tracker import MaskTracker

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
IDLE_SECONDS = 24 * 3600  # A session expires this long after its last request.
RELOAD_SECONDS = 30  # A session outlives its page by this long, since the page may be reloading.
PANELS = "grounding", "searching", "reviewing"


@dataclasses.dataclass
class Panel:
    """The part of the page that shows the latest request of one kind."""

    sentence: str = ""
    job: BackgroundJob | None = None
    message: dict[str, Any] = dataclasses.field(default_factory=dict)  # Shown if there is no job.
    corrected: dict[str, Any] | None = None  # The result that the job corrects, if it does.

    @property
    def is_busy(self) -> bool:
        return bool(self.job and not self.job.future.done())

    def clear(self, **message: str) -> None:
        if self.job:
            self.job.cancel()
        self.job, self.message, self.corrected = None, message, None

    def cancel(self) -> None:
        corrected = self.corrected
        self.clear(notice="Cancelled.")
        self.message = corrected or self.message

    @property
    def state(self) -> dict[str, Any]:
        return self.job.state if self.job else self.message

    def html(self) -> str:
        return TEMPLATES.get_template("panel.html").render(self.state)


@dataclasses.dataclass(frozen=True)
class Upload:
    path: pathlib.Path
    folder: tempfile.TemporaryDirectory[str] | None = None  # Deletes the file with this object.


class Session:
    def __init__(self, runner: Runner, tracker: MaskTracker) -> None:
        # Each session has a runner of its own, which caches its video's features.
        self.grounder = Grounder(dataclasses.replace(runner), tracker)
        self.panels = {name: Panel() for name in PANELS}
        self.upload: Upload | None = None
        self.expires_at = 0.0

    def set_upload(self, upload: Upload | None, **message: str) -> None:
        self.upload = upload
        self.panels["grounding"].clear(**message)

    def to_json(self) -> dict[str, Any]:
        # "is_busy" is read first, so that the page polls again if a job ends in between.
        return {
            "is_busy": any(panel.is_busy for panel in self.panels.values()),
            "video": self.upload.path.name if self.upload else "",
            "panels": {name: panel.html() for name, panel in self.panels.items()},
            "sentences": {name: panel.sentence for name, panel in self.panels.items()},
        }

    def ground(
        self, video: pathlib.Path | None, sentence: str, by_hand: bool = False, **options: Any
    ) -> Result:
        """Grounds the sentence, and removes the server's paths from any error message.

        With `by_hand`, the result has no objects yet, and the user clicks on them.
        """
        if not video:
            raise UserError("Upload a video first.")
        phrases.check_sentence(sentence)
        try:
            if by_hand:
                return labelling.unlabelled(Video.open(video), sentence)
            with feature_cache.paused():  # Nothing of an upload may outlive the server.
                return self.grounder.ground(video, sentence, **options)
        except UserError as error:
            message = str(error).replace(f"{video}: The sentence", "The sentence")
            raise UserError(message.replace(f"{video.parent}{os.sep}", "")) from error


class SessionManager:
    """Holds all sessions, and runs their requests one at a time on a worker thread."""

    def __init__(
        self,
        runner: Runner,
        library: views.ServedLibrary | None,
        scratch: pathlib.Path,
        tracker: MaskTracker | None = None,
    ) -> None:
        self._runner, self.library, self.scratch = runner, library, scratch
        self._tracker = tracker or MaskTracker.named()
        self.worker = concurrent.futures.ThreadPoolExecutor(1)
        self.results = ResultStore()
        self.sessions: dict[str, Session] = {}
        if library:
            library.reuse_models(runner.engine)

    def get(self, session_id: str, lifetime: float = IDLE_SECONDS) -> Session:
        """Returns the session, or a new one, and sets it to expire in `lifetime` seconds."""
        session = self.sessions.get(session_id) or Session(self._runner, self._tracker)
        session.expires_at = time.monotonic() + lifetime
        self.sessions[session_id] = session
        return session

    def remove_expired(self, now: float) -> None:
        for session_id, session in list(self.sessions.items()):
            if session.expires_at <= now:
                self.sessions.pop(session_id, None)
                for panel in session.panels.values():
                    panel.clear()

    def ground(self, session: Session, sentence: str, **options: bool) -> None:
        upload = session.upload  # The job keeps this file alive, even if another is uploaded.

        def work(files: ResultFiles) -> dict[str, Any]:
            result = session.ground(upload.path if upload else None, sentence, **options)
            return views.grounding_view(result, files)

        self._start(session.panels["grounding"], sentence, work)

    def click(self, session: Session, click: dict[str, Any]) -> None:
        """Follows the object under a click. If that fails or is cancelled, the result stays."""
        panel, upload = session.panels["grounding"], session.upload
        if "result" not in (before := panel.state) or not upload:
            return

        def work(files: ResultFiles, sentence: str = panel.sentence) -> dict[str, Any]:
            try:
                prompt, replace = clicks.to_prompt(before["result"], click)
                inputs = before["result"], sentence, prompt, replace
                with feature_cache.paused():
                    result = labelling.add(self._tracker, *inputs)
            except UserError as error:
                return before | {
                    "warnings": [str(error).replace(f"{upload.path.parent}{os.sep}", "")]
                }
            return views.grounding_view(result, files)

        self._start(panel, panel.sentence, work)
        panel.corrected = before

    def search(self, session: Session, sentence: str) -> None:
        if library := self.library:
            panel = session.panels["searching"]
            self._start(panel, sentence, lambda files: library.search_view(sentence, files))

    def review(self, session: Session, sentences: str) -> None:
        if library := self.library:
            panel = session.panels["reviewing"]
            self._start(panel, sentences, lambda files: library.review_view(sentences, files))

    def _start(self, panel: Panel, sentence: str, work: Callable[[ResultFiles], Any]) -> None:
        """Replaces the panel's job with a new one."""
        panel.clear()
        panels = (p for session in list(self.sessions.values()) for p in session.panels.values())
        is_queued = any(other.is_busy for other in panels)
        panel.sentence = sentence
        panel.job = BackgroundJob(
            self.worker, lambda: work(self.results.create(self.scratch)), is_queued=is_queued
        )
