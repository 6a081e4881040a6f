"""A request that runs on the worker thread, reports its progress and can be cancelled."""

import concurrent.futures
import logging
import time
from collections.abc import Callable
from typing import Any

from omnistvg_jax.core import progress
from omnistvg_jax.core.errors import UserError

_log = logging.getLogger(__name__)


class BackgroundJob:
    def __init__(
        self, worker: concurrent.futures.Executor, work: Callable[[], Any], *, is_queued: bool
    ) -> None:
        # The variables of `panel.html`. They are replaced whole, so any thread may read them.
        self.state: dict[str, Any] = {"status": "Starting", "is_queued": is_queued}
        self.is_cancelled = False
        self._steps: dict[str, float] = {}  # When each began.
        self.future = worker.submit(self._run, work)

    def cancel(self) -> None:
        """Work that has already begun stops at its next progress update."""
        self.is_cancelled = True
        self.future.cancel()

    def _run(self, work: Callable[[], Any]) -> None:
        progress.observer.set(self._on_progress)
        try:
            self.state = {"status": "Starting"}
            self.state = work()
        except concurrent.futures.CancelledError:
            pass
        except (UserError, OSError) as error:
            self.state = {"error": str(error)}
        except MemoryError:
            self.state = {"error": "The server has too little memory for this."}
        except Exception:
            _log.exception("A request failed.")
            self.state = {"error": "An internal error occurred. The server's log has the cause."}
        finally:
            progress.observer.set(None)

    def _on_progress(self, step: str, count: int, total: int) -> None:
        if self.is_cancelled:
            raise concurrent.futures.CancelledError
        if not count or step not in self._steps:
            self._steps[step] = time.monotonic()
        seconds_left = (time.monotonic() - self._steps[step]) * (total - count) / max(count, 1)
        finished = [other for other in self._steps if other != step]
        state = {"step": step, "count": count, "total": total, "finished_steps": finished}
        self.state = state | {"minutes_left": round(seconds_left / 60)}
