"""Configs that earlier releases stored, or that users copied from them, beside today's."""

import json

import pytest

from omnistvg_jax import cli, settings, tasks
from omnistvg_jax.core import migrations
from omnistvg_jax.formats import weight_files as files
from omnistvg_jax.formats.workdir import Workdir


def deciding(config):
    """The fields without those that say how the work is shared out, saved and reported."""
    idle = (
        "parallel.memory_gib",
        "train.checkpoint_minutes",
        "train.paper_row",
        "train.then_evaluate",
    )
    fields = settings.flatten(config).items()
    return {name: x for name, x in fields if name not in (*idle, *settings.AUTO_DEFAULTS)}


@pytest.mark.parametrize("commit", ["892275e", "858d059"])
def test_every_variant_continues_under_todays_defaults(release):
    stored = sorted(release.glob("configs/*/*.json"))
    assert len(stored) > 10
    for path in stored:
        earlier, today = settings.read(path), settings.load(f"{path.parent.name}:{path.stem}")
        migrations.resume(today, earlier, typed=())
        assert deciding(today) == deciding(earlier), path


@pytest.mark.parametrize(
    ("field", "value"),
    [("model.pointing", "true"), ("loss.inside_weight", "2"), ("loss.giou_weight", "1")],
)
def test_only_the_field_that_the_user_changed_is_refused(release, field, value, capsys):
    started = json.loads((release / "commands.json").read_text())["paper"]
    flags = f"--workdir={release / 'runs/paper'}", f"--config.{field}={value}"
    assert cli.main(["train", *started, *flags]) == 1
    [change] = capsys.readouterr().err.split("continue it:")[1].strip().splitlines()
    assert change.startswith(f"{field}: ")


def test_a_run_of_todays_defaults_takes_none_back():
    earlier = settings.override(settings.load("omnitube"), {"model.pointing": "false"})
    migrations.follow(today := settings.load("omnitube"), earlier, typed=())
    assert today.model.pointing


def test_a_users_copy_of_the_released_file_builds_the_released_model(release):
    fields = json.loads((release / "exports/paper/config.json").read_text())
    del fields["format_version"]
    (path := release / "mine.py").write_text(
        f"from ml_collections import ConfigDict\nget_config = lambda: ConfigDict({fields!r})"
    )
    config, export = settings.load(str(path)), Workdir(release / "exports/paper")
    shapes = tasks.for_config(config, export.read_assets()).model.shapes
    assert shapes.keys() == files.read(export.path / "model.safetensors").keys()
