"""What each open tab has asked for. A panel shows its tab's last request, and nothing older."""

import concurrent.futures
import dataclasses
import os
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jinja2

from omnistvg_jax.app import views
from omnistvg_jax.app.jobs import BackgroundJob
from omnistvg_jax.app.result_store import ResultStore
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.inference.grounder import Grounder
from omnistvg_jax.inference.result import Result
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
KEPT_SECONDS = 24 * 3600  # After a tab was last heard from.
RELOAD_SECONDS = 30  # A tab that leaves may only be reloading.
PANELS = "grounding", "searching"


@dataclasses.dataclass
class Panel:
    sentence: str = ""
    job: BackgroundJob | None = None
    message: dict[str, str] = dataclasses.field(default_factory=dict)  # Shown if there is no job.

    def clear(self, **message: str) -> None:
        if self.job:
            self.job.cancel()
        self.job, self.message = None, message

    def cancel(self) -> None:
        if self.is_busy:
            self.clear(notice="Cancelled.")

    @property
    def is_busy(self) -> bool:
        return bool(self.job and not self.job.future.done())

    def html(self) -> str:
        return TEMPLATES.get_template("panel.html").render(
            self.job.state if self.job else self.message
        )


@dataclasses.dataclass(frozen=True)
class Upload:
    path: pathlib.Path
    folder: tempfile.TemporaryDirectory[str] | None = None  # The file goes when this does.


@dataclasses.dataclass
class Tab:
    grounder: Grounder  # It keeps the features of this tab's video.
    panels: dict[str, Panel]
    upload: Upload | None = None
    deadline: float = 0

    def take(self, upload: Upload | None, **message: str) -> None:
        self.upload = upload
        self.panels["grounding"].clear(**message)

    def state(self) -> dict[str, Any]:
        is_busy = any(
            panel.is_busy for panel in self.panels.values()
        )  # Before the panels are read.
        return {
            "is_busy": is_busy,
            "video": self.upload.path.name if self.upload else "",
            "panels": {name: panel.html() for name, panel in self.panels.items()},
            "sentences": {name: panel.sentence for name, panel in self.panels.items()},
        }


class SessionManager:
    def __init__(
        self, runner: Runner, folder: views.ServedLibrary | None, scratch: pathlib.Path
    ) -> None:
        self._runner, self.folder, self.shelves = runner, folder, ResultStore(scratch)
        self.worker, self.scratch = concurrent.futures.ThreadPoolExecutor(1), scratch
        self._tabs: dict[str, Tab] = {}

    def tab(self, name: str) -> Tab:
        if not (tab := self._tabs.get(name)):
            grounder = Grounder(dataclasses.replace(self._runner))
            tab = Tab(grounder, {panel: Panel() for panel in PANELS})
        tab.deadline, self._tabs[name] = time.monotonic() + KEPT_SECONDS, tab
        return tab

    def leave(self, name: str) -> None:
        self.tab(name).deadline = time.monotonic() + RELOAD_SECONDS

    def forget(self, now: float) -> None:
        """Stops the work, and removes the files, of the tabs whose time is up by then."""
        for name, tab in list(self._tabs.items()):
            if tab.deadline <= now:
                self._tabs.pop(name, None)
                for panel in tab.panels.values():
                    panel.clear()

    def close(self) -> None:
        self.forget(float("inf"))
        self.worker.shutdown(cancel_futures=True)

    def ground(self, tab: Tab, sentence: str, subject: bool) -> None:
        def work(upload: Upload | None = tab.upload) -> dict[str, Any]:
            video = upload.path if upload else None
            result = self.result(tab, video, sentence, subject)
            return views.of_result(result, video or pathlib.Path(), self.shelves.new())

        self._start(tab.panels["grounding"], sentence, work)

    def result(
        self, tab: Tab, video: pathlib.Path | None, sentence: str, subject: bool = False
    ) -> Result:
        """Its errors do not tell where uploads are kept, and blame the video only for its own."""
        if not video:
            raise UserError("Upload a video first.")
        phrases.check_sentence(sentence)
        try:
            return tab.grounder.ground(video, sentence, subject=subject)
        except UserError as error:
            said = str(error).replace(f"{video}: The sentence", "The sentence")
            raise UserError(said.replace(f"{video.parent}{os.sep}", "")) from error

    def search(self, tab: Tab, sentence: str, top: int) -> None:
        if folder := self.folder:
            panel = tab.panels["searching"]
            self._start(panel, sentence, lambda: folder.answer(sentence, top, self.shelves.new()))

    def _start(self, panel: Panel, sentence: str, work: Callable[[], Any]) -> None:
        """The work takes the place of what the panel was doing."""
        panel.clear()
        others = (other for tab in list(self._tabs.values()) for other in tab.panels.values())
        is_behind = any(other.is_busy for other in others)
        panel.sentence, panel.job = sentence, BackgroundJob(self.worker, work, is_behind=is_behind)
