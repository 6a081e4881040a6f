"""The models' work: one job at a time, in turn. Each says how far it is, and can be stopped."""

import concurrent.futures
import logging
from collections.abc import Callable
from typing import Any

from omnistvg_jax.core import progress
from omnistvg_jax.core.errors import UserError

_log = logging.getLogger(__name__)


class BackgroundJob:
    """Its `state` is replaced whole, so another thread may read it at any time."""

    def __init__(
        self, worker: concurrent.futures.Executor, work: Callable[[], Any], *, is_behind: bool
    ) -> None:
        step = "Waiting for another request" if is_behind else "Starting"
        self.state: dict[str, Any] = {"step": step, "count": 0, "total": 0}
        self._steps: dict[str, None] = {}
        self.is_cancelled = False
        self.future = worker.submit(self._run, work)

    def cancel(self) -> None:
        """Work that has begun stops at its next step."""
        self.is_cancelled = True
        self.future.cancel()

    def _run(self, work: Callable[[], Any]) -> None:
        before = progress.observer.set(self._tell)
        try:
            self.state = {"step": "Starting", "count": 0, "total": 0}
            self.state = {"answer": work()}
        except concurrent.futures.CancelledError:
            pass
        except (UserError, OSError) as error:
            self.state = {"error": str(error)}
        except MemoryError:
            self.state = {"error": "The server has too little memory for this."}
        except Exception:
            _log.exception("A request failed.")
            self.state = {
                "error": "This failed inside the program; the server's log has the cause."
            }
        finally:
            progress.observer.reset(before)

    def _tell(self, step: str, count: int, total: int) -> None:
        if self.is_cancelled:
            raise concurrent.futures.CancelledError
        self._steps[step] = None
        done = [other for other in self._steps if other != step]
        self.state = {"step": step, "count": count, "total": total, "done": done, "is_step": True}
