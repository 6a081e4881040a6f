"""Release 858d059's runs and exports, made as test_release.py says, and never to be made again.

The paper's run held out two of its four training videos, by the rule of that release.
"""

import json
import shutil

import pytest

import omnistvg_jax
from omnistvg_jax import cli
from tests import helpers
from tests.release.test_release import assert_same, command, predictions


@pytest.fixture
def commit():
    return "858d059"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paper", "moments"])
def test_a_run_and_its_export_predict_the_same_and_the_run_continues(release, name, capsys):
    workdir = release / "runs" / name
    expected, history = predictions(workdir), helpers.read_lines(workdir / "metrics.jsonl")
    assert cli.main(["compare", str(workdir)]) == 0
    source = helpers.flags(data__source=f"/example/{'shapes' if name == 'paper' else 'events'}")
    for folder in (workdir, release / "exports" / name):
        assert cli.main(["eval", f"--workdir={folder}", *source]) == 0
        assert_same(predictions(folder), expected)
    assert cli.main(command(release, name, workdir, "--config.train.then_evaluate=false")) == 0
    assert "from step 2" in capsys.readouterr().err
    last = helpers.read_lines(workdir / "metrics.jsonl")[-1]
    for scalar in {"loss", "val/m_tIoU", "val/m_vIoU"} & history[-1].keys():
        assert last[scalar] == pytest.approx(history[-1][scalar], rel=1e-3)


def test_a_run_keeps_its_split_and_notices_corrected_boxes(release, capsys):
    workdir, source = release / "runs/paper", release / "shapes"
    held = omnistvg_jax.evaluate(workdir, split="val")["strict"]["videos"].keys()
    helpers.edit_json(workdir / "config.json", lambda own: own["data"].update(source=str(source)))

    def correct(records):
        records["train-00000.mp4"]["bbox"][0]["bbox"][0][2] -= 1

    helpers.edit_json(source / "annos/train.json", correct)
    assert cli.main(command(release, "paper", workdir, f"--config.data.source={source}")) == 1
    assert "a change in the labels" in capsys.readouterr().err
    more = json.loads((source / "annos/test.json").read_text())
    helpers.edit_json(source / "annos/train.json", lambda records: records.update(more))
    now = omnistvg_jax.evaluate(workdir, split="val")["strict"]["videos"]
    assert len(held) == 2 and {key for key in now if key.startswith("train")} == held
    shutil.rmtree(release / "prepared")
    with pytest.raises(ValueError, match="split 'val' is not known"):
        omnistvg_jax.evaluate(workdir, split="val")
