import dataclasses
import json
import types

import chex
import jax
import numpy as np
import pytest

from omnistvg_jax import cli, settings, tasks
from omnistvg_jax.core.arrays import pad
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.base import fake_batch, with_model_fields
from omnistvg_jax.training import memory, memory_search
from omnistvg_jax.training import state as states
from omnistvg_jax.training.memory import Hardware, MemoryStrategy
from omnistvg_jax.training.optimizer import Optimizer
from tests import helpers
from tests.training import runs


@pytest.fixture
def search(monkeypatch):
    """Makes a search for 8 devices and a batch of 32, in which memory follows a formula."""
    compiled, model = [], tasks.for_config(settings.load("omnitube")).model

    class FakeCandidate:
        step = types.SimpleNamespace(start_compiling_update=lambda *_: None)
        traced = None

        def __init__(self, model, optimizer, hardware, strategy, frames):
            self.strategy, self.videos_per_device = strategy, -(-4 // strategy.accumulate)
            self.resident_bytes = 4800 // strategy.fsdp
            self._frames = self.videos_per_device * int(frames)

        def traced_bytes(self):
            return 1000 * self._frames

        def required_bytes(self):
            compiled.append(self.strategy)
            return self.resident_bytes + 2000 + self._frames * (60 if self.strategy.remat else 100)

    monkeypatch.setattr(memory_search, "StepCandidate", FakeCandidate)
    monkeypatch.setattr(memory_search, "fake_batch", lambda *args: np.int64(args[-1]))

    def make(capacity, auto_fields=settings.AUTO_DEFAULTS, kind="gpu", fraction=1, **fields):
        devices = [types.SimpleNamespace(device_kind=kind)] * 8
        hardware = Hardware(devices, capacity, target_fraction=fraction)
        optimizer, changed = (
            Optimizer(model.config.optimizer, 1, 32),
            with_model_fields(model, **fields),
        )
        return memory_search.MemorySearch(changed, optimizer, hardware, auto_fields, 200)

    make.compiled = compiled
    return make


@pytest.mark.parametrize(
    ("capacity", "expected", "compilations"),
    [
        (900_000, MemoryStrategy(1, False, 1), 1),
        (87_000, MemoryStrategy(1, False, 1), 3),
        (80_000, MemoryStrategy(2, False, 1), 2),
        (40_000, MemoryStrategy(4, False, 1), 1),
        (24_000, MemoryStrategy(4, False, 8), 2),
        (20_000, MemoryStrategy(4, True, 1), 2),
        (16_000, MemoryStrategy(4, True, 8), 3),
    ],
)
def test_the_fastest_strategy_that_fits_is_found_in_few_compilations(
    search, capacity, expected, compilations
):
    assert search(capacity).best() == expected and len(search.compiled) == compilations


def test_a_cpu_keeps_room_for_its_heap_unless_one_video_needs_it(search):
    assert search(100_000, fraction=0.5).best() == MemoryStrategy(2, False, 1)
    assert search(30_000, fraction=0.5).best() == MemoryStrategy(4, False, 1)


def test_an_explicit_value_wins(search):
    assert search(900_000, ["train.accumulate"], remat=True).best() == MemoryStrategy(1, True, 1)
    assert search(60_000, ["model.remat", "parallel.fsdp"]).best() == MemoryStrategy(1, True, 1)


def test_if_nothing_fits_the_message_gives_frames_that_do(search, tmp_path):
    with pytest.raises(UserError, match=r"data\.max_frames=(\d+)") as refusal:
        (found := search(12_000)).choose(tmp_path / "memory.json", True)
    frames = int(str(refusal.value).rpartition("=")[2].rstrip("."))
    assert 0.85 * 12_000 < found.required_bytes(MemoryStrategy(4, True, 8), frames) <= 12_000
    assert "too many" in search(1000).advice(MemoryStrategy(4, True, 8))


def test_the_choice_is_recorded_and_made_again_only_on_other_hardware(search, tmp_path):
    record = tmp_path / "memory.json"
    for capacity, kind, compilations in [(16_000, "a", 3), (16_000, "a", 0), (40_000, "b", 1)]:
        search.compiled.clear()
        chosen = search(capacity, kind=kind).choose(record, True)
        assert len(search.compiled) == compilations
        assert json.loads(record.read_text())["chosen"] == dataclasses.asdict(chosen)


def test_a_run_moves_to_smaller_devices_and_ends_the_same(linear_run, shapes, tmp_path, capsys):
    workdir = helpers.copy_at_step_20(linear_run, tmp_path)
    [needed] = json.loads((linear_run / "memory.json").read_text())["measured"].values()
    fields = {"parallel__memory_gib": 0.99 * needed / 2**30}
    assert cli.main(runs.train_command(shapes, workdir, **fields)) == 0
    assert "Chose train.accumulate=2 model.remat=false" in capsys.readouterr().err
    assert helpers.losses(workdir) == pytest.approx(helpers.losses(linear_run), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["omnitube", "rgtr"])
def test_with_dropout_no_strategy_changes_the_loss_or_the_gradients(name):
    if name == "omnitube":  # The frozen backbones have no dropout.
        fields = {"data.canvas": "24,24", "model.appearance.depths": "1,"}
        config = helpers.tiny_config(**fields, optimizer__frozen=("appearance*", "motion*"))
    else:
        fields = {f"model.{part}layers": "1" for part in ("cross_", "encoder_", "regions.")}
        config = settings.override(settings.load("rgtr:demo"), fields | {"matcher": "device"})
    model = with_model_fields(tasks.for_config(config).model, dropout=0.2)
    trained, frozen = map(helpers.noise_like, states.shapes(model))
    batch, results = fake_batch(model, np.random.default_rng(0), 5, 4), []
    optimizer = Optimizer(model.config.optimizer, 1, 5)
    for devices, strategy in [(1, MemoryStrategy(1, False, 1)), (2, MemoryStrategy(3, True, 2))]:
        hardware = Hardware(jax.devices()[:devices], 0)
        candidate = memory.StepCandidate(model, optimizer, hardware, strategy, batch)
        parts = [
            jax.tree.map(lambda x, p=indices: pad(x[p[p >= 0]], len(p)), batch).replace(
                index=indices
            )
            for indices in candidate.devices.batch_indices(5, strategy.accumulate)
        ]
        arguments = candidate.devices.put((trained, frozen, np.int32(7)))
        results.append(
            jax.device_get(candidate.step.gradients(*arguments, map(candidate.step.put, parts)))
        )
    whole, split = results
    chex.assert_trees_all_close(split.terms, whole.terms, rtol=1e-5, atol=1e-6)
    largest = max(np.abs(x).max() for x in whole.gradients.values())
    for path, x in whole.gradients.items():
        np.testing.assert_allclose(split.gradients[path], x, atol=1e-4 * largest, err_msg=path)
