import dataclasses
import json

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


@pytest.fixture
def search(monkeypatch):
    """A search among made-up programs for 8 devices and a batch of 32, with those it compiles."""
    compiled, model = [], tasks.for_config(settings.load("omnitube")).model

    class Program:
        def __init__(self, model, optimizer, target, setting, frames):
            self.setting, self.frames, self.videos = (
                setting,
                int(frames),
                -(-4 // setting.accumulate),
            )
            self.held = 4800 // setting.fsdp

        def intermediates(self):
            return 100 * self.videos * self.frames * 10

        def needs(self):
            compiled.append(self.setting)
            return (
                self.held + 2000 + self.videos * self.frames * (60 if self.setting.remat else 100)
            )

    monkeypatch.setattr(memory_search, "Program", Program)
    monkeypatch.setattr(memory_search.MemorySearch, "_example", lambda _, frames: np.int64(frames))

    def make(capacity, automatic=settings.AUTO_DEFAULTS, kind="card", ample=1, **fields):
        devices = [type("Device", (), {"device_kind": kind})] * 8
        optimizer = Optimizer(model.config.optimizer, 1, 32)
        return memory_search.MemorySearch(
            with_model_fields(model, **fields),
            optimizer,
            Hardware(devices, capacity, ample=ample),
            automatic,
            200,
        )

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
def test_the_fastest_setting_that_fits_is_found_in_few_compilations(
    search, capacity, expected, compilations
):
    assert search(capacity).best() == expected and len(search.compiled) == compilations


def test_a_cpu_keeps_room_for_its_heap_unless_one_video_needs_it(search):
    assert search(100_000, ample=0.5).best() == MemoryStrategy(2, False, 1)
    assert search(30_000, ample=0.5).best() == MemoryStrategy(4, False, 1)


def test_an_explicit_value_wins(search):
    assert search(900_000, ["train.accumulate"], remat=True).best() == MemoryStrategy(1, True, 1)
    assert search(60_000, ["model.remat", "parallel.fsdp"]).best() == MemoryStrategy(1, True, 1)


def test_if_nothing_fits_the_message_gives_frames_that_do(search, tmp_path):
    with pytest.raises(UserError, match=r"data\.max_frames=(\d+)") as refusal:
        memory_search.choose(found := search(12_000), tmp_path / "memory.json", True)
    frames = int(str(refusal.value).rpartition("=")[2].rstrip("."))
    assert 0.85 * 12_000 < found.required_bytes(MemoryStrategy(4, True, 8), frames) <= 12_000
    assert "too many" in search(1000).advice(MemoryStrategy(4, True, 8))


def test_the_choice_is_recorded_and_made_again_only_on_other_hardware(search, tmp_path):
    record = tmp_path / "memory.json"
    for capacity, kind, compilations in [(16_000, "a", 3), (16_000, "a", 0), (40_000, "b", 1)]:
        search.compiled.clear()
        chosen = memory_search.choose(search(capacity, kind=kind), record, True).strategy
        assert len(search.compiled) == compilations
        assert json.loads(record.read_text())["chosen"] == dataclasses.asdict(chosen)


def test_a_run_moves_to_smaller_devices_and_ends_the_same(run, shapes, tmp_path, capsys):
    workdir = helpers.copy_at_step_20(run, tmp_path)
    [needed] = json.loads((run / "memory.json").read_text())["measured"].values()
    fields = {"parallel__memory_gib": 0.99 * needed / 2**30, "train__then_evaluate": False}
    assert cli.main(helpers.train_command(shapes, workdir, **fields)) == 0
    assert "Chose train.accumulate=2 model.remat=false" in capsys.readouterr().err
    assert helpers.losses(workdir) == pytest.approx(helpers.losses(run), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["omnitube", "rgtr"])
def test_with_dropout_no_setting_changes_the_loss_or_the_gradients(name):
    config = helpers.tiny_config() if name == "omnitube" else settings.load("rgtr:demo")
    model = with_model_fields(tasks.for_config(config).model, dropout=0.2)
    trained, frozen = map(helpers.noise_like, states.shapes(model))
    batch, results = fake_batch(model, np.random.default_rng(0), 5, 4), []
    optimizer = Optimizer(model.config.optimizer, 1, 5)
    for devices, setting in [(1, MemoryStrategy(1, False, 1)), (2, MemoryStrategy(3, True, 2))]:
        target = Hardware(jax.devices()[:devices], 0)
        program = memory.StepCandidate(model, optimizer, target, setting, batch)
        parts = [
            jax.tree.map(lambda x, p=places: pad(x[p[p >= 0]], len(p)), batch).replace(index=places)
            for places in program.devices.batch_indices(5, setting.accumulate)
        ]
        arguments = program.devices.put((trained, frozen, np.int32(7)))
        results.append(
            jax.device_get(program.step.gradients(*arguments, map(program.step.put, parts)))
        )
    whole, split = results
    chex.assert_trees_all_close(split.terms, whole.terms, rtol=1e-5, atol=1e-6)
    largest = max(np.abs(x).max() for x in whole.gradients.values())
    for path, x in whole.gradients.items():
        np.testing.assert_allclose(split.gradients[path], x, atol=1e-4 * largest, err_msg=path)
