"""One trainer owns a workdir, and a damaged checkpoint does not end its run."""

import os
import shutil
import socket

import pytest

from omnistvg_jax import cli
from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.training import logs, workdir_lock
from tests import helpers


def test_a_second_trainer_is_refused_but_readers_are_not(moments_run, tmp_path, capsys):
    workdir = shutil.copytree(moments_run, tmp_path / "run")
    with workdir_lock.hold(workdir):
        assert cli.main(helpers.moments_command(workdir)) == 1
        assert f"Process {os.getpid()} on " in capsys.readouterr().err
        assert cli.main(["export", f"--workdir={workdir}", str(tmp_path / "export")]) == 0
        assert cli.main(["eval", f"--workdir={workdir}"]) == 0
    assert cli.main(helpers.moments_command(workdir)) == 0


def meet_from_other_hosts(place):
    workdir = storage.to_path(place)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workdir_lock, "_BEAT", 0.2)
        patch.setattr(socket, "gethostname", lambda: "first")
        with workdir_lock.hold(workdir) as check:
            patch.setattr(socket, "gethostname", lambda: "second")
            with pytest.raises(UserError, match="on first is training"), workdir_lock.hold(workdir):
                pass
            check()
            last = (workdir / ".trainer.json").read_bytes()
        (workdir / ".trainer.json").write_bytes(last)  # As SIGKILL leaves it.
        patch.setattr(workdir_lock, "_PATIENCE", 0.5)
        with workdir_lock.hold(workdir) as check:
            check()
    assert not (workdir / ".trainer.json").exists()


def test_another_host_is_told_by_its_heartbeat(tmp_path):
    meet_from_other_hosts(str(tmp_path))


def test_a_bucket_has_one_owner_too(bucket):
    helpers.call_apart(meet_from_other_hosts, "gs://bucket/run")


def test_a_copy_of_a_running_workdir_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir_lock, "_SHORT_PATIENCE", 0.5)
    with workdir_lock.hold(tmp_path / "a") as check:
        with workdir_lock.hold(shutil.copytree(tmp_path / "a", tmp_path / "b")):
            check()
        assert not any((tmp_path / "b").iterdir())


def test_a_trainer_that_was_taken_for_dead_stops(tmp_path):
    with workdir_lock.hold(tmp_path) as check:
        helpers.edit_json(tmp_path / ".trainer.json", lambda note: note.update(token="", pid=7))
        with pytest.raises(UserError, match="Process 7 on"):
            check()
    assert (tmp_path / ".trainer.json").exists()


def test_a_damaged_line_of_the_log_is_passed_over(tmp_path, warnings):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n\0\0\0{"a": 1}\n{"step": 3}\n{"st')
    assert logs.read_history(tmp_path) == [{"step": 1}, {"step": 3}]
    assert ["line 2 is damaged" in warning for warning in warnings()] == [True]


def _files(checkpoint, pattern):
    found = [path for path in checkpoint.glob(pattern) if path.is_file()]
    assert found
    return found


DAMAGE = {
    "no about": lambda folder: shutil.rmtree(folder / "about"),
    "no item": lambda folder: shutil.rmtree(folder / "moment2"),
    "empty files": lambda folder: [path.write_bytes(b"") for path in _files(folder, "**/*")],
    "short data": lambda folder: [
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        for path in _files(folder, "frozen/ocdbt*/d/*")
    ],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(run, shapes, tmp_path, capsys, damage):
    workdir = shutil.copytree(run, tmp_path / "run")
    DAMAGE[damage](workdir / "checkpoints/40")
    if damage != "no item":
        assert cli.main(["eval", f"--workdir={workdir}", "--checkpoint=latest"]) == 1
        assert "40 is damaged" in capsys.readouterr().err
    assert cli.main(helpers.train_command(shapes, workdir, **{"train.then_evaluate": False})) == 0
    said = capsys.readouterr().err
    assert "Continuing from step 20" in said and "40.1.bak" in said and "Traceback" not in said
    assert (workdir / "checkpoints/40.1.bak").is_dir()
    assert helpers.losses(workdir) == helpers.losses(run)


def test_with_no_whole_checkpoint_nothing_is_moved(run, shapes, tmp_path, capsys):
    workdir = shutil.copytree(run, tmp_path / "run")
    for folder in (before := sorted((workdir / "checkpoints").iterdir())):
        DAMAGE["no about"](folder)
    assert cli.main(helpers.train_command(shapes, workdir)) == 1
    assert "No checkpoint is whole" in capsys.readouterr().err
    assert sorted((workdir / "checkpoints").iterdir()) == before
