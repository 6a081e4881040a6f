"""What each open tab has asked for. A panel shows its tab's last request, and nothing older."""

import asyncio
import concurrent.futures
import dataclasses
import os
import pathlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import jinja2

from omnistvg_jax.app import answers
from omnistvg_jax.app.jobs import Job
from omnistvg_jax.app.shelves import Shelves
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.inference.grounder import Grounder
from omnistvg_jax.inference.result import Result
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases

_REFRESH_SECONDS = 0.25
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)


class Panel:
    def __init__(self, worker: concurrent.futures.Executor) -> None:
        self._worker, self._notice = worker, ""
        self._job: Job | None = None

    def clear(self, notice: str = "") -> str:
        if self._job:
            self._job.cancel()
        self._job, self._notice = None, notice
        return self._html()

    def cancel(self) -> str:
        return self.clear("Cancelled.") if self._is_busy() else self._html()

    async def run(self, work: Callable[[], Any]) -> AsyncIterator[str]:
        """Takes the place of what it was doing, and yields the panel until the work ends."""
        self.clear()
        self._job = job = Job(self._worker, work)
        while self._job is job and self._is_busy():
            yield self._html()
            await asyncio.sleep(_REFRESH_SECONDS)
        yield self._html()

    def _is_busy(self) -> bool:
        return bool(self._job and not self._job.future.done())

    def _html(self) -> str:
        state = self._job.state if self._job else {"notice": self._notice}
        page = _TEMPLATES.get_template("panel.html").render(state)
        return page.encode(errors="replace").decode()  # A file's name need not be valid text.


@dataclasses.dataclass(frozen=True)
class Tab:
    grounder: Grounder  # It keeps the features of this tab's video.
    grounding: Panel
    searching: Panel


class Desk:
    def __init__(
        self, runner: Runner, folder: answers.Folder | None, scratch: pathlib.Path
    ) -> None:
        self._runner, self.folder, self.shelves = runner, folder, Shelves(scratch)
        self.worker = concurrent.futures.ThreadPoolExecutor(1)
        self._tabs: dict[str, Tab] = {}

    def tab(self, name: str) -> Tab:
        if name not in self._tabs:
            grounder = Grounder(dataclasses.replace(self._runner))
            self._tabs[name] = Tab(grounder, Panel(self.worker), Panel(self.worker))
        return self._tabs[name]

    def leave(self, name: str) -> None:
        if tab := self._tabs.pop(name, None):
            tab.grounding.clear()
            tab.searching.clear()

    def close(self) -> None:
        for name in list(self._tabs):
            self.leave(name)
        self.worker.shutdown(cancel_futures=True)

    def ground(
        self, name: str, video: str | None, sentence: str, subject: bool
    ) -> AsyncIterator[str]:
        def work() -> dict[str, Any]:
            result = self.result(name, video, sentence, subject)
            return answers.of_result(result, pathlib.Path(video or ""), self.shelves.new())

        return self.tab(name).grounding.run(work)

    def result(self, name: str, video: str | None, sentence: str, subject: bool = False) -> Result:
        """Its errors do not tell where uploads are kept, and blame the video only for its own."""
        if not video:
            raise UserError("Upload a video first.")
        phrases.check_sentence(sentence)
        try:
            return self.tab(name).grounder.ground(video, sentence, subject=subject)
        except UserError as error:
            said = str(error).replace(f"{video}: The sentence", "The sentence")
            raise UserError(said.replace(f"{pathlib.Path(video).parent}{os.sep}", "")) from error

    def search(self, name: str, sentence: str, top: int) -> AsyncIterator[str]:
        folder = self.folder
        assert folder
        return self.tab(name).searching.run(
            lambda: folder.answer(sentence, top, self.shelves.new())
        )
