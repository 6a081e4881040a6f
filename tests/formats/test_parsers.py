"""Any small change to a valid file gives a result or a one-line error."""

import json

import hypothesis
import pytest
from hypothesis import strategies as st

from omnistvg_jax import cli
from tests import helpers, strategies

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PIECES = [
    *"\"',;:\t\n\r -.0159e{}[]#/\\\0é",
    "",
    "1e999",
    "1e300",
    "nan",
    "\\ud800",
    "9" * 30,
    "x" * 300,
]
QUERY = {"qid": 1, "query": "a dog", "vid": "v", "duration": 8, "relevant_windows": [[2, 6]]}
QUERY |= {"relevant_clip_ids": [1, 2], "saliency_scores": [[4, 2, 3], [1, 1, 0]]}
FILES = {
    "truth.json": json.dumps({"v": helpers.record(video="v.mp4", segment=[0, 20])}),
    "guess.json": json.dumps({"v": helpers.record()}),
    "truth.jsonl": json.dumps(QUERY),
    "guess.jsonl": json.dumps(
        {"qid": 1, "pred_relevant_windows": [[2, 5, 0.5]], "pred_saliency_scores": [0, 1, 1, 0]}
    ),
    "sta.txt": "v 0 1##a man\nv 2.0 6.5##a dog\n",
    "charades.json": json.dumps({"v": {"duration": 8}}),
    "tacos.json": json.dumps(
        {"v": {"sentences": ["a"], "timestamps": [[1, 9]], "fps": 3, "num_frames": 30}}
    ),
    "s.csv": 'video,sentence,labels,st_frame\ntest-00000.mp4,"a man, a dog",man;dog,1\n',
    "test-00000.txt": "frame,id,x,y,w,h\n1,1,5,5,9,9,1,1,1\n3,1,6,5,9,9,1,1,1\n2,2,0,0,9,9,1,2,1\n",
}
COMMANDS = {
    "truth.json": "score truth.json guess.json",
    "guess.json": "score truth.json guess.json --protocol=official",
    "sta.txt": "score sta.txt guess.jsonl",
    "charades.json": "score sta.txt guess.jsonl",
    "tacos.json": "score tacos.json guess.jsonl",
    **dict.fromkeys(("truth.jsonl", "guess.jsonl"), "score truth.jsonl guess.jsonl"),
    **dict.fromkeys(("s.csv", "test-00000.txt"), "convert s.csv set --tracks=. --videos=videos"),
}


@st.composite
def retyped(draw, text):
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(st.sampled_from(PIECES)) + text[start + draw(st.integers(0, 3)) :]


@st.composite
def with_another_value(draw, value):
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 5)) == 0:
        return draw(strategies.json_values)
    place = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[place] = draw(with_another_value(value[place]))
    return changed


@pytest.mark.parametrize("name", FILES)
def test_a_changed_file(name, shapes, tmp_path_factory, monkeypatch, capsys):
    changes = retyped(FILES[name])
    if ".json" in name:
        changes |= with_another_value(json.loads(FILES[name])).map(json.dumps)

    @hypothesis.settings(max_examples=40)
    @hypothesis.example(FILES[name])
    @hypothesis.given(changes)
    def run(text):
        monkeypatch.chdir(folder := tmp_path_factory.mktemp("changed"))
        (folder / "videos").symlink_to(shapes / "videos")
        for other, content in (FILES | {name: text}).items():
            (folder / other).write_bytes(content.encode())
        status = cli.main(COMMANDS[name].split())
        error = capsys.readouterr().err.partition("error: ")[2]
        assert status == bool(error) and not (status and text == FILES[name])
        if error and COMMANDS[name].startswith("convert"):  # It gives a line for each row.
            assert all(line.startswith(("s.csv", "Nothing was")) for line in error.splitlines())
        else:
            assert error.count("\n") == status

    run()
