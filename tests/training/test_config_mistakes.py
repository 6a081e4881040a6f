"""A config field that would have no effect is refused, and never ignored."""

import json
import shutil

import pytest

import omnistvg_jax
from omnistvg_jax import UserError, cli, load_config, settings, tasks
from omnistvg_jax.language import text
from omnistvg_jax.models import registry
from omnistvg_jax.training import state as states
from tests import helpers


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("omnitube:demo", "train.batchsize = 4", "did you mean 'train.batch_size'"),
        ("omnitube:demo", "model.text.layer = 4", "did you mean 'model.text.layers'"),
        ("omnitube:demo", "optimiser = {'warmup': 0.1}", "did you mean 'optimizer.warmup'"),
        ("rgtr:demo", "loss.regions.iou_wieght = 1", "did you mean 'loss.regions.iou_weight'"),
        ("rgtr:demo", "optimizer.part_rates.encodr = 1.0", "'encodr'; did you mean 'encoder'"),
        ("rgtr:demo", "optimizer.linear_parts = ('encoder/*',)", "did you mean 'encoder'"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, capsys, name, line, message):
    (path := tmp_path / "mine.py").write_text(
        "from omnistvg_jax import load_config\ndef get_config():\n"
        f"    config = load_config({name!r}).unlock()\n    config.{line}\n    return config"
    )
    assert cli.main(["train", f"--config={path}", f"--workdir={tmp_path / 'run'}"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["omnitube:demo_region", "omnitube:open", "rgtr", "tubedetr:demo"])
def test_the_shipped_configs_have_no_such_mistake(name):
    registry.check_fields(config := settings.load(name))
    states.check_parts(tasks.for_config(config).model)


def test_a_stored_run_with_an_unknown_field_still_opens(linear_run, tmp_path):
    workdir = shutil.copytree(linear_run, tmp_path / "run")
    helpers.edit_json(workdir / "config.json", lambda own: own["train"].update(batchsize=4))
    assert (
        cli.main(["export", f"--workdir={workdir}", "--trust-code", str(tmp_path / "export")]) == 0
    )


@pytest.mark.parametrize(
    ("name", "fields", "unfrozen"),
    [
        ("omnitube", {}, []),
        ("omnitube", {"weights.motion": ""}, ["motion/*"]),
        ("omnitube:demo", {}, []),
        ("omnitube:small", {"weights.pretrained": False}, ["appearance/*", "text/*"]),
        ("tubedetr", {"weights.pretrained": False}, ["appearance/stem/*", "appearance/stage1_*"]),
    ],
)
def test_only_pretrained_backbones_stay_frozen(name, fields, unfrozen):
    assert tasks.for_config(load_config(name, fields)).model.patterns_to_unfreeze() == unfrozen


def test_more_objects_than_queries_stop_training_and_fail_the_check(shapes, tmp_path, capsys):
    assert cli.main(helpers.train_command(shapes, tmp_path, **{"model.num_queries": 1})) == 1
    assert "would be learned as background. Pass --config.model.num_" in capsys.readouterr().err
    assert cli.main(["check", str(shapes), "--no-decode", "--config.model.num_queries=1"]) == 1


def test_fine_tuning_gives_new_words_tokens_of_their_own():
    stored = text.fit_tokenizer(["the red square"])
    old, new = map(text.Tokenizer, (stored, text.extend_vocabulary(stored, ["the cat or dog"], 7)))
    assert new("the red square") == old("the red square") and len(set(new("cat or dog x"))) == 4
    with pytest.raises(UserError, match="3 more, such as 'cat'"):
        text.extend_vocabulary(stored, ["the cat or dog"], 6)


@pytest.mark.parametrize("name", ["run", "moments_run"])
@pytest.mark.parametrize("value", [None, "", 7, [7]])
def test_damaged_assets_are_named(run, request, tmp_path, name, value):
    original = request.getfixturevalue(name)
    workdir = shutil.copytree(original, tmp_path / "run", ignore=shutil.ignore_patterns("check*"))
    fields = json.loads((workdir / "assets.json").read_text())
    spoiled = {} if value is None else dict.fromkeys(fields, value)
    (workdir / "assets.json").write_text(json.dumps(spoiled | {"format_version": 1}))
    for opens in (omnistvg_jax.evaluate, omnistvg_jax.Grounder.load):
        with pytest.raises(UserError, match="assets"):
            opens(workdir)
