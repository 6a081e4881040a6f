"""Runs each notebook from its first cell, with small settings, in a stand-in for Colab."""

import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest
from PIL import Image, ImageDraw

from omnistvg_jax.pipelines.synthetic import shapes
from tests import helpers

FOLDER = pathlib.Path(__file__).parents[2] / "colab"
# Each dialog gives the next of the user's files, and is cancelled when there are none left.
FILES = """
import json, os, pathlib, shutil
waiting = json.loads(os.environ["UPLOADS"])

def upload():
    chosen = [pathlib.Path(shutil.copy(waiting.pop(0), "."))] if waiting else []
    return {path.name: path.read_bytes() for path in chosen}
"""


@pytest.fixture
def execute(tmp_path, monkeypatch, request):
    # On simulated devices, the real frozen models would spend time on a batch's padding.
    devices = 1 if "siglip" in request.fixturenames else 2
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(devices))
    programs = helpers.environment_without_us(tmp_path / "env")
    (colab := tmp_path / "modules/google/colab").mkdir(parents=True)
    (colab / "files.py").write_text(FILES)
    (colab / "output.py").touch()  # JAX imports it.
    (kernel := tmp_path / "kernels/python3").mkdir(parents=True)
    start = "-m", "ipykernel_launcher", "-f", "{connection_file}"
    argv = str(programs / "python"), *start, "--IPKernelApp.exec_lines=import numpy, google.colab"
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Colab"}))
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")

    def run(name, *uploads, source="", **parameters):
        monkeypatch.setenv("UPLOADS", json.dumps(list(map(str, uploads))))
        notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
        assert notebook.metadata.accelerator == "GPU"
        for cell in notebook.cells:
            cell.source = cell.source.replace('SOURCE = ""', f"SOURCE = {str(source)!r}")
            if "parameters" in cell.metadata.get("tags", ()):
                cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
        shown = str([cell.get("outputs") for cell in notebook.cells])
        assert f"Device: {devices} x cpu" in shown
        return shown

    return run


def test_grounding_an_uploaded_video(execute, wheel, siglip, tmp_path_factory, tmp_path):
    picture = Image.new("RGB", (480, 270), "white")
    ImageDraw.Draw(picture).ellipse((60, 140, 160, 240), "red")
    picture.save(video := tmp_path_factory.mktemp("mine") / "my ball.gif")
    shown = execute("ground", wheel, video, SENTENCE="[a red circle] rests")
    assert "<video" in shown and "a red circle: " in shown and "Not found" in shown
    assert list(json.loads((tmp_path / "result.json").read_text())) == ["my ball.gif"]


def test_grounding_the_generated_video(execute, wheel, siglip):
    assert "a blue square: " in execute("ground", wheel, FPS=0.5)


@pytest.mark.slow
def test_training(execute, wheel):
    fields = helpers.TINY | helpers.LEAN | {"data.generated_videos": 20, "train.steps": 4}
    shown = execute("train", source=wheel, FLAGS=shlex.join(helpers.flags(**fields)))
    assert "<h1>demo: OmniTube" in shown and "eval_swapped" in shown


@pytest.mark.slow
def test_training_on_uploaded_videos(execute, wheel, owlvit, siglip, tmp_path_factory):
    shapes.generate((own := tmp_path_factory.mktemp("own")) / "it's $mine", {"train": 4}, 0)
    fields = {"data.fps": 0.3, "data.val_fraction": 0.5, "data.buckets": 1, "train.steps": 2}
    archive = shutil.make_archive(own.parent / "my videos", "zip", own)
    shown = execute("train", archive, source=wheel, FLAGS=shlex.join(helpers.flags(**fields)))
    assert "<h1>open: OmniTube" in shown and "before training" in shown and "eval_swapped" in shown


@pytest.mark.slow
def test_moments(execute, wheel):
    flags = helpers.flags(data__generated_videos=20, train__steps=4, matcher="device")
    shown = execute("moments", wheel, FLAGS=" ".join(flags), BATCHES="32")
    assert "<h1>moments: RGTR" in shown and "image/png" in shown


@pytest.mark.parametrize(
    ("plugin", "extra"),
    [("jax_cuda12_plugin", "cuda12"), ("jax-cuda13-plugin", "cuda13"), ("libtpu", "tpu")],
)
def test_installing_keeps_the_accelerator_and_the_imported_numpy(
    tmp_path, monkeypatch, plugin, extra
):
    [cell] = {nbformat.read(path, 4).cells[1].source for path in FOLDER.glob("*.ipynb")}
    (about := tmp_path / "plugin-1.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: {plugin}\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    asked, done = [], subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: asked.extend(command) or done)
    exec(cell.replace('SOURCE = ""', 'SOURCE = "https://example.org/a/b"'), {})
    numpy = f"numpy=={sys.modules['numpy'].__version__}"
    assert {"git+https://example.org/a/b", f"jax[{extra}]", numpy} <= set(asked)
