import random
import resource
import shutil
import signal
import time
import types

import chex
import jax
import numpy as np
import pytest

from omnistvg_jax import cli, tasks
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.formats.checkpoints import Checkpoints, CheckpointWriter
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.tasks.tubes import TubeTask
from omnistvg_jax.training import forecast, signals
from omnistvg_jax.training import state as states
from omnistvg_jax.training.meter import TrainingMeter
from tests import helpers

# JAX keeps a program with no callback in its cache, so each restart is quick.
FIELDS = {"matcher": "device", "model__dropout": 0.1, "train__then_evaluate": False}
FIELDS |= {
    "train__steps": 40,
    "train__checkpoint_every": 7,
    "train__log_every": 3,
    "train__eval_every": 21,
}


def saved(workdir, name="latest"):
    config, checkpoints = Workdir(workdir).read_config(), Checkpoints(workdir / "checkpoints")
    trained, _ = Devices().abstract(states.shapes(tasks.for_config(config).model))
    items = dict.fromkeys(("params", "ema", "moment1", "moment2"), trained)
    return jax.device_get(checkpoints.restore(checkpoints.choose(name), **items))


def steps(workdir):
    return Checkpoints(workdir / "checkpoints").steps()


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert cli.main(helpers.train_command(shapes, workdir, **FIELDS)) == 0
    return workdir


def test_a_run_killed_again_and_again_ends_bit_for_bit_the_same(unbroken, shapes, tmp_path):
    command, rng = helpers.train_command(shapes, tmp_path, **FIELDS), random.Random(0)

    def saving():
        return any(tmp_path.glob("checkpoints/*tmp*"))

    def interrupt(condition, number, delay=0.0):
        process = helpers.spawn(command)
        helpers.wait_for(condition, process)
        time.sleep(delay)
        process.send_signal(number)
        return helpers.finish(process, status=143 if number == signal.SIGTERM else -number)[0]

    interrupt(lambda: (tmp_path / "checkpoints/7").exists() and saving(), signal.SIGKILL)
    assert saving()
    interrupt((tmp_path / "checkpoints/14").exists, signal.SIGKILL, rng.uniform(0, 0.3))
    output = interrupt((tmp_path / "checkpoints/21").exists, signal.SIGTERM)
    assert f"Saved step {steps(tmp_path)[-1]} on SIGTERM" in output
    helpers.finish(helpers.spawn(command))

    chex.assert_trees_all_equal(saved(tmp_path), saved(unbroken))
    assert helpers.losses(tmp_path) == helpers.losses(unbroken)
    assert steps(tmp_path) == steps(unbroken) and not saving()


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGHUP, "SIGHUP"), (signal.SIGINT, "Ctrl-C")]
)
def test_a_lost_terminal_or_ctrl_c_saves(shapes, tmp_path, monkeypatch, capsys, number, cause):
    before, add = signal.signal(number, signal.default_int_handler), TrainingMeter.add

    def signalled(meter, step, report):
        add(meter, step, report)
        if step == 2:
            signal.raise_signal(number)

    monkeypatch.setattr(TrainingMeter, "add", signalled)
    try:
        assert cli.main(helpers.train_command(shapes, tmp_path, **FIELDS)) == 128 + number
    finally:
        assert signal.signal(number, before) == signal.default_int_handler
    assert steps(tmp_path) == [2] and f"Saved step 2 on {cause}" in capsys.readouterr().err


def test_checkpoints_come_by_the_minute_and_the_end_is_foretold(
    shapes, tmp_path, monkeypatch, capsys
):
    clock, saves = types.SimpleNamespace(now=0.0), []
    clock.monotonic, add = lambda: clock.now, TrainingMeter.add
    monkeypatch.setattr(
        TrainingMeter, "add", lambda *given: (add(*given), setattr(clock, "now", clock.now + 90))
    )
    for module in (signals, forecast):
        monkeypatch.setattr(module, "time", clock)
    helpers.spy(monkeypatch, CheckpointWriter, "save", saves)
    fields = FIELDS | {"train__checkpoint_every": 1000, "data__val_fraction": 0, "train__steps": 35}
    assert cli.main(helpers.train_command(shapes, tmp_path, **fields)) == 0
    assert [step for _, step, *_ in saves] == [10, 20, 30, 35]
    assert "At 90 s a step, training ends in 0:21:00" in capsys.readouterr().err  # After step 21.


@pytest.mark.slow
def test_a_run_continues_on_other_devices_with_sharded_parameters(run, shapes, tmp_path):
    workdir = helpers.copy_at_step_20(run, tmp_path)
    command = helpers.train_command(shapes, workdir, parallel__fsdp=4, train__then_evaluate=False)
    [output] = helpers.finish(helpers.spawn(command, devices=4))
    assert "on 4 x cpu, from step 20" in output
    assert helpers.losses(workdir) == pytest.approx(helpers.losses(run), rel=1e-3)


def test_a_failed_save_leaves_the_earlier_checkpoints_whole(
    unbroken, shapes, tmp_path, monkeypatch
):
    # The limit below would leave cut-off programs in the cache that all the tests share.
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "1e6")
    workdir = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("40"))
    before, weights = steps(workdir), saved(workdir)
    process = helpers.spawn(helpers.train_command(shapes, workdir, **FIELDS), fresh=True)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))  # As on a full disk.
    [output] = helpers.finish(process, status=1)
    assert "Cannot save a checkpoint" in output and "Traceback" not in output
    assert steps(workdir) == before
    chex.assert_trees_all_equal(saved(workdir), weights)


def test_the_best_checkpoint_is_kept_and_starts_another_run(shapes, tmp_path, monkeypatch):
    first, second, scores, score = (
        tmp_path / "a",
        tmp_path / "b",
        iter([9, 1, 2, 0, 0]),
        TubeTask.score,
    )

    def scripted(*arguments, **options):
        evaluation = score(*arguments, **options)
        evaluation.headline["m_vIoU"] = next(scores)
        return evaluation

    monkeypatch.setattr(TubeTask, "score", scripted)
    often = {"train__eval_every": 10, "train__checkpoint_every": 10}
    assert cli.main(helpers.train_command(shapes, first, **FIELDS | often)) == 0
    assert steps(first) == [10, 30, 40]
    still = {"optimizer__learning_rate": 0, "train__steps": 1, "init_from": first}
    assert cli.main(helpers.train_command(shapes, second, **FIELDS | still)) == 0
    path = "encoder/text_type"
    np.testing.assert_array_equal(saved(second)["params"][path], saved(first, "10")["ema"][path])
