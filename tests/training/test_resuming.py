"""A run that is interrupted, in any way, resumes to the result of one that was not."""

import shutil
import signal
import time
import types

import chex
import jax
import pytest

from omnistvg_jax import cli, tasks
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.formats.checkpoints import Checkpoints, CheckpointWriter
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.tasks.tubes import TubeTask
from omnistvg_jax.training import meter, signals
from omnistvg_jax.training import state as states
from tests import helpers, processes
from tests.training import runs


def saved_arrays(workdir, name="latest"):
    model = tasks.for_config(Workdir(workdir).read_config(trust_code=True)).model
    trained, _ = Devices().abstract(states.shapes(model))
    items = dict.fromkeys(("params", "ema", "moment1", "moment2"), trained)
    checkpoints = Checkpoints(workdir / "checkpoints")
    return jax.device_get(checkpoints.restore(checkpoints.choose(name), **items))


def after_each_step(monkeypatch, callback):
    add = meter.TrainingMeter.add
    monkeypatch.setattr(meter.TrainingMeter, "add", lambda *args: add(*args) or callback(args[1]))


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_bit_for_bit_the_same(linear_run, shapes, tmp_path):
    # The checkpoints fall between the log's lines, so the running means are restored too.
    command = runs.train_command(shapes, tmp_path, train__checkpoint_every=3)

    def is_saving():
        return any(tmp_path.glob("checkpoints/*tmp*"))

    def interrupt(number, condition=lambda: True):
        """Sends the signal once the process has finished a checkpoint of its own."""
        before, process = runs.saved_steps(tmp_path)[-1:], helpers.spawn(command)
        helpers.wait_for(lambda: runs.saved_steps(tmp_path)[-1:] > before and condition(), process)
        process.send_signal(number)
        return helpers.finish(process, status=143 if number == signal.SIGTERM else -number)[0]

    interrupt(signal.SIGKILL, is_saving)
    assert is_saving()
    interrupt(signal.SIGKILL)
    output = interrupt(signal.SIGTERM)
    assert f"Saved step {runs.saved_steps(tmp_path)[-1]} on SIGTERM" in output
    assert cli.main(runs.train_command(shapes, tmp_path)) == 0

    chex.assert_trees_all_equal(saved_arrays(tmp_path), saved_arrays(linear_run))
    assert helpers.losses(tmp_path) == helpers.losses(linear_run) and not is_saving()


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGHUP, "SIGHUP"), (signal.SIGINT, "Ctrl-C")]
)
def test_a_lost_terminal_or_ctrl_c_saves(shapes, tmp_path, monkeypatch, capsys, number, cause):
    before = signal.signal(number, signal.default_int_handler)
    after_each_step(monkeypatch, lambda step: step == 2 and signal.raise_signal(number))
    try:
        assert cli.main(runs.train_command(shapes, tmp_path)) == 128 + number
    finally:
        assert signal.signal(number, before) == signal.default_int_handler
    assert runs.saved_steps(tmp_path) == [2]
    assert f"Saved step 2 on {cause}" in capsys.readouterr().err


def test_checkpoints_follow_the_clock_and_the_finish_time_is_estimated(
    shapes, tmp_path, monkeypatch, capsys
):
    clock, saves = types.SimpleNamespace(now=0.0, perf_counter=time.perf_counter), []
    clock.monotonic = lambda: clock.now
    after_each_step(monkeypatch, lambda step: setattr(clock, "now", 90 * step))
    for module in (signals, meter):
        monkeypatch.setattr(module, "time", clock)
    helpers.spy(monkeypatch, CheckpointWriter, "save", saves)
    fields = {"train.checkpoint_every": 1000, "data.val_fraction": 0, "train.steps": 35}
    assert cli.main(runs.train_command(shapes, tmp_path, **fields)) == 0
    assert [step for _, step, *_ in saves] == [10, 20, 30, 35]  # Every 15 minutes.
    printed = capsys.readouterr().err
    assert printed.count("At 90 s a step") == 1 and "ends in 0:21:00" in printed  # After step 21.


@pytest.mark.slow
def test_a_run_continues_on_other_devices_with_sharded_parameters(linear_run, shapes, tmp_path):
    workdir = helpers.copy_at_step_20(linear_run, tmp_path)
    command = runs.train_command(shapes, workdir, parallel__fsdp=4)
    [output] = helpers.finish(helpers.spawn(command, devices=4))
    assert "on 4 x cpu, from step 20" in output
    assert helpers.losses(workdir) == pytest.approx(helpers.losses(linear_run), rel=1e-3)


def test_a_failed_save_leaves_the_earlier_checkpoints_intact(linear_run, shapes, tmp_path):
    workdir = helpers.copy_at_step_20(linear_run, tmp_path)
    process = processes.Forked(runs.train_command(shapes, workdir), 2, max_file_bytes=30_000)
    [output] = helpers.finish(process, status=1)
    assert "Cannot save a checkpoint" in output and "Traceback" not in output
    assert runs.saved_steps(workdir) == [20] and "TensorBoard's log ends at step 40" in output
    chex.assert_trees_all_equal(saved_arrays(workdir), saved_arrays(linear_run, "20"))


def test_the_best_checkpoint_is_kept_and_starts_another_run(shapes, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    scores, score = iter([9, 1, 2, 0, 0]), TubeTask.score

    def scripted(*arguments, **options):
        evaluation = score(*arguments, **options)
        evaluation.headline["m_vIoU"] = next(scores)
        return evaluation

    monkeypatch.setattr(TubeTask, "score", scripted)
    often = {"train.eval_every": 10, "train.checkpoint_every": 10}
    assert cli.main(runs.train_command(shapes, first, **often)) == 0
    assert runs.saved_steps(first) == [10, 30, 40]
    unchanged = {"optimizer.learning_rate": 0, "train.steps": 1, "init_from": first}
    assert cli.main(runs.train_command(shapes, second, **unchanged)) == 0
    chex.assert_trees_all_equal(saved_arrays(second)["params"], saved_arrays(first, "10")["ema"])


def _files(checkpoint, pattern):
    found = [path for path in checkpoint.glob(pattern) if path.is_file()]
    assert found
    return found


DAMAGE = {
    "no metadata": lambda folder: shutil.rmtree(folder / "about"),
    "no item": lambda folder: shutil.rmtree(folder / "moment2"),
    "empty files": lambda folder: [path.write_bytes(b"") for path in _files(folder, "**/*")],
    "short data": lambda folder: [
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        for path in _files(folder, "frozen/ocdbt*/d/*")
    ],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(linear_run, shapes, tmp_path, capsys, damage):
    workdir = shutil.copytree(linear_run, tmp_path / "run")
    DAMAGE[damage](workdir / "checkpoints/40")
    if damage != "no item":
        assert cli.main(runs.eval_command(workdir, "--checkpoint=latest")) == 1
        assert "40 is damaged" in capsys.readouterr().err
    assert cli.main(runs.train_command(shapes, workdir)) == 0
    printed = capsys.readouterr().err
    assert (
        "Continuing from step 20" in printed
        and "40.1.bak" in printed
        and "Traceback" not in printed
    )
    assert (workdir / "checkpoints/40.1.bak").is_dir()
    assert helpers.losses(workdir) == helpers.losses(linear_run)


def test_with_no_readable_checkpoint_nothing_is_moved(linear_run, shapes, tmp_path, capsys):
    workdir = shutil.copytree(linear_run, tmp_path / "run")
    for folder in (before := sorted((workdir / "checkpoints").iterdir())):
        DAMAGE["no metadata"](folder)
    assert cli.main(runs.train_command(shapes, workdir)) == 1
    assert "No checkpoint is readable" in capsys.readouterr().err
    assert sorted((workdir / "checkpoints").iterdir()) == before


@pytest.mark.parametrize(("keep", "expected"), [(9, [4, 24, 40]), (0, list(range(4, 41, 4)))])
def test_slow_saves_are_skipped_unless_all_are_kept(shapes, tmp_path, monkeypatch, keep, expected):
    """A step takes a second and a save 0.9, which is 5% of 18."""
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now

    def taking(seconds, method):
        def timed(*arguments):
            clock.now += seconds
            return method(*arguments)

        return timed

    monkeypatch.setattr(signals, "time", clock)
    monkeypatch.setattr(meter.TrainingMeter, "add", taking(1, meter.TrainingMeter.add))
    monkeypatch.setattr(CheckpointWriter, "save", taking(0.9, CheckpointWriter.save))
    fields = {"train.checkpoint_every": 0, "train.checkpoint_examples": 8, "train.batch_size": 2}
    fields |= {"train.keep_checkpoints": keep, "train.eval_every": 40}
    assert cli.main(runs.train_command(shapes, tmp_path, **fields)) == 0
    assert runs.saved_steps(tmp_path) == expected
