import csv

import pytest
from PIL import Image

from omnistvg_jax import cli
from tests.training import runs


def command(shapes, workdir, *flags):
    fields = {"train__steps": 0, "train__epochs": 2}
    return ["sweep", *runs.train_command(shapes, workdir, **fields)[1:], *flags]


def test_a_sweep_tabulates_quality_against_examples_seen(shapes, tmp_path, capsys):
    flags = "--vary", "train.batch_size", "3", "6", "--seeds", "4", "--points", "2"
    assert cli.main(command(shapes, tmp_path, *flags)) == 0
    assert "| train.batch_size=6 | 12 " in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert [(row["case"], row["seed"], row["examples"], row["sentences"]) for row in rows] == [
        (f"train.batch_size={size}", "4", *point)
        for size in (3, 6)
        for point in [("6", "own"), ("12", "own"), ("12", "swapped")]
    ]
    assert len(Image.open(tmp_path / "sweep.png").getcolors(10**6)) > 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary", "train.batch_size", "2", "0"], "train.batch_size"),
        (["--case", "wide", "model.widht=8"], "did you mean 'model.width'"),
        (["--seeds", "1", "1"], "listed twice"),
        (["--config.data.val_fraction=0"], "needs a validation split"),
    ],
)
def test_a_mistake_in_any_run_is_found_before_the_first(shapes, tmp_path, flags, message, capsys):
    assert cli.main(command(shapes, tmp_path, *flags)) == 1
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
