import json

import hypothesis
import numpy as np

from omnistvg_jax import cli
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.formats.queries import Query
from omnistvg_jax.metrics import moments
from tests import strategies


def test_the_official_evaluators_figures(shared, capsys):
    golden = shared / "golden/qvhighlights"
    truths = shared / "data/annotations/qvhighlights/highlight_val_release.jsonl.gz"
    assert cli.main(["score", str(truths), str(golden / "sample_val_preds.jsonl"), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    expected = json.loads((golden / "sample_val_preds_metrics_raw.json").read_text())["brief"]
    assert len(expected) == 14 and {name: scores[name] for name in expected} == expected
    assert scores.keys() - expected.keys() == {"MR-full-R1@0.3", "MR-full-mIoU"}


@hypothesis.given(strategies.windows, strategies.windows)
def test_scores_are_ordered_perfect_for_the_truth_and_halved_by_a_missing_answer(true, guessed):
    def answer(windows):
        return Grounding(moments=np.column_stack([windows, np.linspace(1, 0, len(windows))]))

    query = Query(0, "a", "v", 150, np.array(true, float))
    scores = moments.score({"0": query}, {"0": answer(guessed)})
    assert (
        100 >= scores["MR-full-R1@0.3"] >= scores["MR-full-R1@0.5"] >= scores["MR-full-R1@0.7"] >= 0
    )
    assert 100 >= scores["MR-full-mAP@0.5"] >= scores["MR-full-mAP"] >= 0
    perfect = moments.score({"0": query, "1": query}, {"0": answer(true)})
    assert {value for name, value in perfect.items() if "full" in name} == {50}
