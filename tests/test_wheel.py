"""The built wheel, installed outside the checkout beside this environment's libraries."""

import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests import helpers

ROOT = pathlib.Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "runs", "build", "pretrained", "*.egg-info", "BOSTVG")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, source], check=True
    )
    shutil.rmtree(source)
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*install, *folder.glob("*.whl")], check=True)
    # A folder named in a .pth file has its own .pth files ignored, the editable install's too.
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "env/bin"


def run(command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()
    return done.stdout


def test_it_trains_and_grounds(installed, shapes, tmp_path):
    command = helpers.train_command(shapes, "run", train__steps=2)
    assert "report.html" in run([installed / "omnistvg", *command], tmp_path)
    ground = [
        "ground",
        shapes / "videos/test-00000.mp4",
        "a square",
        "--workdir=run",
        "--video=a.mp4",
    ]
    assert "Span: " in run([installed / "omnistvg", *ground], tmp_path)


def test_help_needs_no_slow_library(installed, tmp_path):
    program = (
        "import sys, omnistvg_jax.cli as c; print(c.__file__, {'jax', 'numpy'} & {*sys.modules})"
    )
    output = run([installed / "python", "-c", program], tmp_path)
    assert str(installed.parent) in output and output.endswith("set()\n")
