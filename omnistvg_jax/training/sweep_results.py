"""The results of a sweep's runs, each in its own workdir, so that processes can share the sweep."""

import contextlib
import dataclasses
import time
import urllib.parse
from collections.abc import Iterable, Iterator

from ml_collections import ConfigDict

from omnistvg_jax import settings
from omnistvg_jax.core import storage
from omnistvg_jax.core.arrays import matches
from omnistvg_jax.core.typed import Record
from omnistvg_jax.formats.workdir import Workdir, comparable
from omnistvg_jax.report import sweep
from omnistvg_jax.training import workdir_lock
from omnistvg_jax.training.goal import Goal

FORMAT_VERSION = 1
RunKey = tuple[str, int]  # The name of a combination of overrides, and the seed.
_FILE_NAME = "sweep.json"
_RETRY_SECONDS = 0.5
# These may differ between the processes of one sweep.
_MACHINE_FIELDS = "parallel.*", "matcher", "data.prepared_dir", *settings.AUTO_DEFAULTS


class StoredResult(Record):
    run: sweep.SweepRun
    config: str  # A digest of the config, and of the number of validations or the goal.
    inputs: str  # A digest of the data and of the user's code.
    time: float


class PlannedRun:
    def __init__(self, key: RunKey, config: ConfigDict, validations: int | Goal) -> None:
        """`validations` is their number, unless a goal decides when they come."""
        self.key, self.config, self.validations = key, config, validations
        # Training completes the config in place, so the digest is taken now.
        fields = [
            x for x in sorted(comparable(config).items()) if not matches(x[0], _MACHINE_FIELDS)
        ]
        when = vars(validations) if isinstance(validations, Goal) else validations
        self.digest = storage.digest([when, fields])


class SweepResults:
    def __init__(self, folder: storage.Path) -> None:
        self.folder = folder

    def workdir(self, key: RunKey) -> Workdir:
        case, seed = key
        return Workdir(self.folder / urllib.parse.quote(case, safe="=,") / f"seed={seed}")

    def read(self, planned: PlannedRun) -> StoredResult | None:
        """Returns the run's result, unless it has none or that of another config."""
        if not (path := self.workdir(planned.key).path / _FILE_NAME).exists():
            return None
        result = StoredResult.read(storage.read_object(path, FORMAT_VERSION), str(path))
        return result if result.config == planned.digest else None

    def save(self, planned: PlannedRun, run: sweep.SweepRun, inputs: str) -> None:
        result = StoredResult(run=run, config=planned.digest, inputs=inputs, time=time.time())
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(result)}
        storage.write_json(self.workdir(planned.key).path / _FILE_NAME, content)

    def write_table(self, plan: Iterable[PlannedRun]) -> list[sweep.SweepRun]:
        """Writes the table and the plot of every process's results, and returns those results."""
        with self.summarizing():
            if runs := [result.run for planned in plan if (result := self.read(planned))]:
                sweep.write(self.folder, runs)
            return runs

    @contextlib.contextmanager
    def summarizing(self) -> Iterator[None]:
        """Waits for a lock, without which an older summary could replace a newer one."""
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(workdir_lock.hold(self.folder, ".table.json"))
                    break
                except workdir_lock.LockedError:
                    time.sleep(_RETRY_SECONDS)
            yield
