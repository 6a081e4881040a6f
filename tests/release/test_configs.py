"""Configs that earlier releases stored."""

import json

import pytest

from omnistvg_jax import cli, settings, tasks
from omnistvg_jax.core import migrations
from omnistvg_jax.report import comparison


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


@pytest.mark.parametrize("commit", ["892275e", "858d059"])
def test_every_variant_saves_and_validates_as_often_as_it_did(release):
    for path in release.glob("configs/*/*.json"):
        old, new = settings.read(path).train, settings.load(f"{path.parent.name}:{path.stem}").train
        assert new.eval_examples == old.eval_every * new.batch_size, path
        assert new.checkpoint_examples == old.checkpoint_every * new.batch_size, path


@pytest.mark.parametrize("commit", ["892275e", "858d059"])
def test_a_run_with_a_large_batch_keeps_its_batches_and_its_intervals(release):
    stored = settings.read(release / "configs/omnitube/paper.json")
    stored.train.batch_size = 256
    for _ in range(2):  # The second start reads the config that the first one stored.
        config = settings.load_config("omnitube", {"train.batch_size": 256})
        migrations.keep_stored_defaults(config, stored)
        train, stored = tasks.for_config(config).config.train, config
        assert train.group_size == 0
        for is_due in train.validates_after, train.saves_after:
            assert list(filter(is_due, range(1, 1001))) == [500, 1000]


@pytest.mark.parametrize("commit", ["858d059"])
def test_compare_takes_the_new_fields_for_no_difference(release):
    configs = settings.read(release / "configs/omnitube/paper.json"), settings.load("omnitube")
    old, new = (migrations.upgrade_compared_fields(settings.flatten(own)) for own in configs)
    names = {name for name in new if name.startswith(("train.", "optimizer."))}
    assert {name for name in names if old.get(name) != new[name]} <= comparison._IGNORED_FIELDS
