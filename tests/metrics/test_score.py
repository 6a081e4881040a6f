"""`omnistvg_jax.score` and `omnistvg score`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from omnistvg_jax import cli, score
from omnistvg_jax.language import tagger
from tests import helpers

TUBES = {"a": helpers.record()}, {"a": helpers.record(start=1)}
QUERY = {"qid": 1, "vid": "v", "query": "A man runs.", "duration": 30}
MOMENTS = (
    [QUERY | {"relevant_windows": [[0, 10]]}],
    [QUERY | {"pred_relevant_windows": [[0, 8, 1]]}],
)


@pytest.mark.parametrize(
    ("loaded", "protocol", "printed"),
    [(TUBES, "strict", "60.00"), (TUBES, "official", "40.00"), (MOMENTS, "strict", "80.00")],
)
def test_paths_loaded_json_and_the_command_agree(tmp_path, capsys, loaded, protocol, printed):
    paths = [
        helpers.write_lines(tmp_path / f"{n}.jsonl", content)
        if isinstance(content, list)
        else helpers.write_lines(tmp_path / f"{n}.json", [content])
        for n, content in enumerate(loaded)
    ]
    command = ["score", *map(str, paths), "--protocol", protocol]
    assert cli.main([*command, "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)
    assert score(*loaded, protocol) == score(*paths, protocol=protocol) == expected
    assert score(str(paths[0]), loaded[1], protocol) == expected
    assert cli.main(command) == 0 and printed in capsys.readouterr().out


def test_arrays_are_read_and_mistakes_are_named():
    gt, pred = {"a": helpers.record()}, {"a": helpers.record()}
    pred["a"]["bbox"][0]["bbox"] = np.array(pred["a"]["bbox"][0]["bbox"], np.float32)
    assert score(gt, pred)["all"]["m_vIoU"] == 100
    with pytest.raises(ValueError, match=r"^the loaded predictions.*, video 'a'"):
        score(gt, {"a": {}})
    with pytest.raises(ValueError, match=r"^the loaded predictions.*, line 1"):
        score(MOMENTS[0], [QUERY])
    with pytest.raises(ValueError, match="must be a path"):
        score(gt, object())
    with pytest.raises(ValueError, match="'strict' or 'official'"):
        score(gt, pred, "loose")


def test_captions_are_not_tagged_unless_word_accuracy_needs_it(monkeypatch):
    helpers.spy(monkeypatch, tagger, "tag", calls := [])
    two_words = helpers.record([[(0, 0, 10, 10)] * 4] * 2)
    two_words["bbox"][1]["position_id"] = 4
    score(*TUBES)
    score({"a": two_words}, {"a": two_words}, "official")
    assert not calls
    score({"a": two_words}, {"a": two_words})
    assert len(calls) == 1  # The labels count from 0, so the predictions need no tagging.


def test_scoring_does_not_import_jax():
    records = {"a": helpers.record()}
    program = f"import sys, omnistvg_jax as o; o.score({records}, {records}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "scipy" in loaded and "jax" not in loaded
