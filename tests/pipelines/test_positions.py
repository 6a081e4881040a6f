"""Whether `position_id` counts from 0 or from 1 is found from the labels."""

import json
import shutil

import pytest

import omnistvg_jax
from omnistvg_jax import cli, tasks
from omnistvg_jax.language.positions import PositionBaseVotes
from tests import helpers


def relabelled(shapes, folder, position):
    def change(records):
        for tube in (tube for record in records.values() for tube in record["bbox"]):
            tube["position_id"] = position(tube["position_id"])

    for path in shutil.copytree(shapes, folder).glob("annos/*"):
        helpers.edit_json(path, change)
    return folder


def words(source):
    config = helpers.tiny_config(data__source=source)
    task, split = tasks.for_config(config), helpers.open_split(config, "train")
    return [task.read_labelled(split, s, slice(0, 1))[1].positions for s in split.summaries]


def test_words_counted_from_one_give_the_same_labels_and_scores(shapes, tmp_path):
    source = relabelled(shapes, tmp_path / "data", lambda position: position + 1)
    assert words(source) == words(shapes)
    assert cli.main(["check", str(source), "--no-decode"]) == 0
    scores = omnistvg_jax.score(source / "annos/test.json", shapes / "annos/test.json")
    assert scores["all"]["word_accuracy"] == 100
    shutil.rmtree(source)  # What was prepared says it too.
    assert words(source) == words(shapes)


def test_a_base_that_the_labels_contradict_is_refused(shapes, tmp_path, capsys):
    assert cli.main(["check", str(shapes), "--no-decode", "--config.data.position_base=1"]) == 1
    assert "--config.data.position_base=0" in capsys.readouterr().out
    assert cli.main(helpers.train_command(shapes, tmp_path, **{"data.position_base": 1})) == 1
    assert "data.position_base is 1, but of" in capsys.readouterr().err


def test_labels_that_leave_it_unclear_stop_training(shapes, tmp_path, capsys):
    source = relabelled(shapes, tmp_path / "data", lambda _: 1)  # "The red square".
    assert cli.main(helpers.train_command(source, tmp_path / "run")) == 1
    assert "It is unclear how 'position_id' counts" in capsys.readouterr().err
    assert cli.main(["check", str(source), "--no-decode"]) == 1
    assert "words at position_id" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("caption", "positions", "base"),
    [
        ("A man feeds two dogs", [1, 4], 0),
        ("A man feeds two dogs", [2, 5], 1),
        ("A man feeds two dogs", [2, 4], None),
        ("She throws a tennis ball to him", [1, 5], 1),
        ("The tall man turns around", [0], 0),  # As in VidSTG.
        ("Dogs run", [], 0),
    ],
)
def test_one_sentence(caption, positions, base):
    assert PositionBaseVotes.count([(caption, positions)]).base == base


@pytest.mark.parametrize("base", [0, 1])
def test_real_captions(shared, base):
    records = json.loads((shared / "data/real_tubes/annos/train.json").read_text()).values()
    given = [(r["caption"], [tube["position_id"] + base for tube in r["bbox"]]) for r in records]
    assert PositionBaseVotes.count(given).base == base
