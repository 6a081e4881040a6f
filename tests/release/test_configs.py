"""Configs that earlier releases stored."""

import json

import pytest

from omnistvg_jax import cli, settings, tasks


@pytest.mark.parametrize("commit", ["892275e", "858d059"])
def test_every_stored_variant_builds_its_model(release):
    paths = sorted(release.glob("configs/*/*.json"))
    assert len(paths) > 10
    names = {"omnitube": "OmniTube", "rgtr": "RGTR", "tubedetr": "TubeDETR"}
    for path in paths:
        assert tasks.for_config(settings.read(path)).model.NAME.startswith(names[path.parent.name])


@pytest.mark.parametrize(("field", "value"), [("loss.inside_weight", 1), ("loss.giou_weight", 1)])
def test_only_the_field_that_the_user_changed_is_refused(release, field, value, capsys):
    started = json.loads((release / "commands.json").read_text())["paper"]
    flags = f"--workdir={release / 'runs/paper'}", f"--config.{field}={value}"
    assert cli.main(["train", *started, *flags]) == 1
    [change] = capsys.readouterr().err.split("continue it:")[1].strip().splitlines()
    assert change.startswith(f"{field}: ")
