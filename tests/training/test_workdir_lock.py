"""Only one trainer at a time may use a workdir."""

import concurrent.futures
import os
import shutil
import socket
import threading

import pytest

from omnistvg_jax import cli
from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.training import workdir_lock
from tests import helpers
from tests.training import runs


def test_a_second_trainer_is_refused_but_readers_are_not(linear_run, shapes, tmp_path, capsys):
    workdir = shutil.copytree(linear_run, tmp_path / "run")
    with workdir_lock.hold(workdir):
        assert cli.main(runs.train_command(shapes, workdir)) == 1
        assert f"Process {os.getpid()} on " in capsys.readouterr().err
        export = ["export", f"--workdir={workdir}", "--trust-code", str(tmp_path / "export")]
        assert cli.main(export) == 0
        assert cli.main(runs.eval_command(workdir)) == 0
    assert cli.main(runs.train_command(shapes, workdir)) == 0


def meet_from_other_hosts(place):
    workdir = storage.to_path(place)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workdir_lock, "_HEARTBEAT_SECONDS", 0.2)
        patch.setattr(socket, "gethostname", lambda: "first")
        with workdir_lock.hold(workdir) as check:
            patch.setattr(socket, "gethostname", lambda: "second")
            with pytest.raises(UserError, match="on first is training"), workdir_lock.hold(workdir):
                pass
            check()
            last = (workdir / ".trainer.json").read_bytes()
        (workdir / ".trainer.json").write_bytes(last)  # As SIGKILL leaves it.
        patch.setattr(workdir_lock, "_TIMEOUT_SECONDS", 0.5)
        with workdir_lock.hold(workdir) as check:
            check()
    assert not (workdir / ".trainer.json").exists()


def test_another_host_is_recognised_by_its_heartbeat(tmp_path):
    meet_from_other_hosts(str(tmp_path))


def test_a_bucket_has_one_owner_too(bucket):
    helpers.call_apart(meet_from_other_hosts, "gs://bucket/run")


def test_a_copy_of_a_running_workdir_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir_lock, "_LOCAL_TIMEOUT_SECONDS", 0.5)
    with workdir_lock.hold(tmp_path / "a") as check:
        with workdir_lock.hold(shutil.copytree(tmp_path / "a", tmp_path / "b")):
            check()
        assert not any((tmp_path / "b").iterdir())


def test_a_trainer_that_was_presumed_dead_stops(tmp_path):
    with workdir_lock.hold(tmp_path) as check:
        helpers.edit_json(tmp_path / ".trainer.json", lambda owner: owner.update(token="", pid=7))
        with pytest.raises(UserError, match="Process 7 on"):
            check()
    assert (tmp_path / ".trainer.json").exists()


def test_of_trainers_that_all_find_the_workdir_free_one_gets_it(tmp_path, monkeypatch):
    read, together = workdir_lock._Lock._read, threading.Barrier(4, timeout=30)

    def read_together(lock):
        if (owner := read(lock)) is None:
            together.wait()
        return owner

    def acquire(_):
        try:
            workdir_lock._Lock(tmp_path, ".trainer.json").acquire()
        except workdir_lock.LockedError:
            return False
        return True

    monkeypatch.setattr(workdir_lock._Lock, "_read", read_together)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(acquire, range(4))) == 1
