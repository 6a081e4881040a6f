"""Weights & Biases, offline."""

import json
import sys
import types
from unittest import mock

import pytest

from omnistvg_jax import UserError, cli
from omnistvg_jax.training import wandb_log
from tests import helpers
from tests.training import runs

wandb = pytest.importorskip("wandb")


def test_a_continued_run_continues_its_log(linear_run, shapes, tmp_path):
    assert not list(linear_run.glob("wandb*"))
    command = runs.train_command(shapes, tmp_path)
    assert cli.main([*command, "--wandb=shapes"]) == 0
    for step in (tmp_path / "checkpoints").glob("40"):  # As if it had been killed before that.
        step.rename(tmp_path / "lost")
    assert cli.main([*command, "--wandb=shapes"]) == 0
    wandb.teardown()
    name = json.loads((tmp_path / "wandb.json").read_text())["id"]
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{name}.wandb"
    losses = [str(loss).encode() for loss in helpers.losses(tmp_path)]
    assert [loss in first.read_bytes() for loss in losses] == [True] * 8
    assert [loss in second.read_bytes() for loss in losses] == [False] * 4 + [True] * 4


def test_without_the_library_it_says_what_to_install(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert cli.main([*runs.train_command(shapes, tmp_path), "--wandb=shapes"]) == 1
    assert "pip install wandb" in capsys.readouterr().err


def test_a_bad_name_and_a_missing_login_are_refused_before_any_work(monkeypatch):
    with pytest.raises(UserError, match="--wandb: Invalid project name"):
        wandb_log.check("what?")

    def refuse(**_):
        raise wandb.UsageError("No API key configured.")

    online = types.SimpleNamespace(settings=types.SimpleNamespace(mode="online"))
    monkeypatch.setattr(wandb, "setup", lambda: online)
    monkeypatch.setattr(wandb, "login", refuse)
    with pytest.raises(UserError, match="wandb login"):
        wandb_log.check("shapes")


def test_a_failed_run_is_not_shown_as_finished(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "init", lambda **_: run)
    helpers.spoil_labels(monkeypatch, "train")
    run, command = mock.Mock(), runs.train_command(shapes, tmp_path, train__max_skipped=1)
    assert cli.main([*command, "--wandb=shapes"]) == 1
    run.finish.assert_called_once_with(exit_code=1)
