"""`omnistvg_jax.score`."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pytest
from flax import traverse_util

from omnistvg_jax import cli, score
from tests import helpers


@pytest.mark.parametrize("protocol", ["strict", "official"])
def test_tubes_get_the_golden_figures(shared, protocol, capsys):
    folder = shared / "golden/bostvg"
    paths = folder / "annotations.json", folder / "predictions.json"
    assert cli.main(["score", *map(str, paths), "--protocol", protocol, "--json"]) == 0
    found = score(*(json.loads(path.read_text()) for path in paths), protocol)
    assert found == score(*paths, protocol=protocol) == json.loads(capsys.readouterr().out)
    expected = json.loads((folder / "expected.json").read_text())[protocol]
    found, expected = map(traverse_util.flatten_dict, (found, expected))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.01)


def test_so_do_moments(shared):
    truth = shared / "data/annotations/qvhighlights/highlight_val_release.jsonl.gz"
    guess = shared / "golden/qvhighlights/sample_val_preds.jsonl"
    asked = [json.loads(line) for line in gzip.decompress(truth.read_bytes()).splitlines()]
    expected = json.loads(guess.with_name("sample_val_preds_metrics_raw.json").read_text())["brief"]
    assert expected.items() <= (found := score(asked, helpers.read_lines(guess))).items()
    assert found == score(str(truth), guess)


def test_arrays_are_read_and_faults_are_named():
    truth, guess = {"a": helpers.record()}, {"a": helpers.record()}
    guess["a"]["bbox"][0]["bbox"] = np.array(guess["a"]["bbox"][0]["bbox"], np.float32)
    assert score(truth, guess)["all"]["m_vIoU"] == 100
    with pytest.raises(ValueError, match=r"^the loaded predictions\.json, video 'a'"):
        score(truth, {"a": {}})
    with pytest.raises(ValueError, match="strict, official"):
        score(truth, guess, "loose")


def test_it_does_not_import_jax():
    records = {"a": helpers.record()}
    program = f"import sys, omnistvg_jax as o; o.score({records}, {records}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "scipy" in loaded and "jax" not in loaded
