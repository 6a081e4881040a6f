"""Runs each notebook with small settings, and without its cell that installs the package."""

import os
import pathlib
import sys

import nbclient
import nbformat
import pytest

from tests import helpers

FOLDER = pathlib.Path(__file__).parents[1] / "colab"


@pytest.fixture
def execute(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(pathlib.Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def run(name, **parameters):
        notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
        for cell in notebook.cells:
            if "parameters" in cell.metadata.get("tags", ()):
                cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        resources = {"metadata": {"path": tmp_path}}
        nbclient.NotebookClient(
            notebook, skip_cells_with_tag="install", resources=resources
        ).execute()
        return str([cell.get("outputs") for cell in notebook.cells])

    return run


def test_grounding(execute, owlvit):
    shown = execute("ground", FPS=1)
    assert "<video" in shown and "a red circle: " in shown and "Not found" in shown


def test_training(execute):
    fields = helpers.TINY | {"data.generated_videos": 20, "train.steps": 4}
    shown = execute("train", FLAGS=" ".join(helpers.flags(**fields)))
    assert "OmniTube evaluation" in shown and "eval_swapped" in shown


def test_moments(execute):
    flags = helpers.flags(data__generated_videos=20, train__steps=4, matcher="device")
    shown = execute("moments", FLAGS=" ".join(flags), BATCHES="32")
    assert "RGTR evaluation" in shown and "image/png" in shown
