"""The models' work: one job at a time, in turn. Each says how far it is, and can be stopped."""

import concurrent.futures
import logging
from collections.abc import Callable
from typing import Any

from omnistvg_jax.core import progress
from omnistvg_jax.core.errors import UserError

_log = logging.getLogger(__name__)


class Job:
    """Its `state` is replaced whole, so another thread may read it at any time."""

    def __init__(self, worker: concurrent.futures.Executor, work: Callable[[], Any]) -> None:
        self.state: dict[str, Any] = {"step": "Waiting for another request"}
        self._is_cancelled = False
        self.future = worker.submit(self._run, work)

    def cancel(self) -> None:
        """Work that has begun stops at its next step."""
        self._is_cancelled = True
        self.future.cancel()

    def _run(self, work: Callable[[], Any]) -> None:
        before = progress.observer.set(self._tell)
        try:
            self._tell("Starting", 0, 0)
            self.state = {"answer": work()}
        except concurrent.futures.CancelledError:
            pass
        except (UserError, OSError) as error:
            self.state = {"error": str(error)}
        except Exception:
            _log.exception("A request failed.")
            self.state = {
                "error": "This failed inside the program; the server's log has the cause."
            }
        finally:
            progress.observer.reset(before)

    def _tell(self, step: str, count: int, total: int) -> None:
        if self._is_cancelled:
            raise concurrent.futures.CancelledError
        self.state = {"step": step, "count": count, "total": total}
