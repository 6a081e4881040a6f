"""The results of a sweep's runs, each in its own workdir, so that processes can share the sweep."""

import dataclasses
import time
import urllib.parse
from collections.abc import Mapping

from ml_collections import ConfigDict

from omnistvg_jax import settings
from omnistvg_jax.core import storage
from omnistvg_jax.core.arrays import matches
from omnistvg_jax.core.typed import Record
from omnistvg_jax.formats.workdir import Workdir, comparable
from omnistvg_jax.report import sweep
from omnistvg_jax.training import workdir_lock

FORMAT_VERSION = 1
RunKey = tuple[str, int]  # The name of a combination of overrides, and the seed.
_FILE_NAME = "sweep.json"
_RETRY_SECONDS = 0.5
# These may differ between the processes of one sweep.
_MACHINE_FIELDS = "parallel.*", "matcher", "data.prepared_dir", *settings.AUTO_DEFAULTS


class StoredResult(Record):
    run: sweep.SweepRun
    config: str  # A digest of the config and of the number of validations.
    inputs: str  # A digest of the data and of the user's code.
    time: float


class SweepResults:
    def __init__(
        self, folder: storage.Path, configs: Mapping[RunKey, ConfigDict], points: int
    ) -> None:
        self._folder = folder
        self._digests = {key: _digest(config, points) for key, config in configs.items()}

    def workdir(self, key: RunKey) -> Workdir:
        case, seed = key
        return Workdir(self._folder / urllib.parse.quote(case, safe="=,") / f"seed={seed}")

    def read(self, key: RunKey) -> StoredResult | None:
        """Returns the run's result, unless it has none or that of another config."""
        if not (path := self.workdir(key).path / _FILE_NAME).exists():
            return None
        result = StoredResult.read(storage.read_object(path, FORMAT_VERSION), str(path))
        return result if result.config == self._digests[key] else None

    def save(self, run: sweep.SweepRun, inputs: str) -> None:
        key = run.case, run.seed
        result = StoredResult(run=run, config=self._digests[key], inputs=inputs, time=time.time())
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(result)}
        storage.write_json(self.workdir(key).path / _FILE_NAME, content)

    def write_table(self) -> list[sweep.SweepRun]:
        """Writes the table and the plot of every process's results, and returns those results."""
        while True:  # Without the lock, an older table could replace a newer one.
            try:
                with workdir_lock.hold(self._folder, ".table.json"):
                    runs = [result.run for key in self._digests if (result := self.read(key))]
                    if runs:
                        sweep.write(self._folder, runs)
                    return runs
            except workdir_lock.LockedError:
                time.sleep(_RETRY_SECONDS)


def _digest(config: ConfigDict, points: int) -> str:
    fields = sorted(comparable(config).items())
    return storage.digest([points, [x for x in fields if not matches(x[0], _MACHINE_FIELDS)]])
