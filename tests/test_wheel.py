"""The built wheel, installed outside the checkout beside this environment's libraries."""

import os
import pathlib
import subprocess

import pytest

from tests import helpers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    programs = helpers.environment_without_us(tmp_path_factory.mktemp("installed"))
    install = "-m", "pip", "install", "--no-deps", "--no-index", wheel
    subprocess.run([programs / "python", *install], check=True)
    return programs


def call(command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()
    return done.stdout


def test_the_docs_decoder_trains_stops_continues_grounds_and_is_compared(
    installed, run, shapes, tmp_path
):
    page = (pathlib.Path(__file__).parents[1] / "docs/extending.md").read_text()
    code = page.split("```python\n")[1].split("```")[0]
    assert len(code.splitlines()) < 60
    (tmp_path / "mine.py").write_text(code)
    omnistvg, fields = installed / "omnistvg", {"train__steps": 150, "train__eval_every": 150}
    train = [omnistvg, *helpers.train_command(shapes, "mine", **fields), "--config=mine.py"]
    process = subprocess.Popen(train, cwd=tmp_path, text=True)
    helpers.wait_for(lambda: helpers.losses(tmp_path / "mine"), process)
    process.terminate()
    helpers.finish(process, status=143)
    assert len(helpers.losses(tmp_path / "mine")) < 30
    assert "report.html" in call(train, tmp_path)
    losses = helpers.losses(tmp_path / "mine")
    assert len(losses) == 30 and losses[-1] < losses[0]
    video, trained = (
        shapes / "videos/test-00000.mp4",
        (f"--workdir={tmp_path / 'mine'}", "--trust-code"),
    )
    ground = [omnistvg, "ground", video, "a square", *trained, f"--video={tmp_path / 'a.mp4'}"]
    assert "Span: " in call(ground, shapes)
    table = call([omnistvg, "compare", run, "mine"], tmp_path)
    assert "code.temporal_decoder=mine.py:ConvolutionalDecoder" in table


def test_help_needs_no_slow_library(installed, tmp_path):
    program = (
        "import sys, omnistvg_jax.cli as c; print(c.__file__, {'jax', 'numpy'} & {*sys.modules})"
    )
    output = call([installed / "python", "-c", program], tmp_path)
    assert str(installed.parent) in output and output.endswith("set()\n")
