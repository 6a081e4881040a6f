import importlib.metadata
import os
import subprocess
import sys

import pytest

from omnistvg_jax.cli import platforms


@pytest.fixture
def choose(tmp_path, monkeypatch, caplog):
    """Runs `choose` on a made-up machine, before JAX is imported."""

    def run(asked=None, devices=(), packages=()):
        for name in devices:
            (tmp_path / name).touch()
        plugins = [name for name in packages if "plugin" in name]
        monkeypatch.setattr(platforms, "_DEVICES", tmp_path)
        monkeypatch.setattr(platforms, "_installed", packages.__contains__)
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
        monkeypatch.setattr(platforms._log, "handlers", [caplog.handler])
        monkeypatch.setenv("JAX_PLATFORMS", asked or "")
        platforms._warn_of_an_unusable_gpu.cache_clear()
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "jax")
            platforms.choose()
        return os.environ["JAX_PLATFORMS"], caplog.text

    return run


@pytest.mark.parametrize(
    ("asked", "chosen"), [("cuda", "cuda,cpu"), ("tpu", "tpu,cpu"), ("cpu,cuda", "cpu,cuda")]
)
def test_the_cpu_backend_stays_behind_the_accelerator(choose, asked, chosen):
    assert choose(asked) == (chosen, "")


def test_that_reaches_a_jax_that_is_already_imported():
    program = (
        "import jax, omnistvg_jax.cli.platforms as p; p.choose(); print(jax.config.jax_platforms)"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cuda"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed == "cuda,cpu\n"


def test_a_gpu_without_its_plugin_is_named(choose):
    chosen, said = choose(devices=["nvidia3"])
    assert chosen == "cpu" and "NVIDIA GPU" in said and "jax[cuda12]" in said


def test_nothing_is_said_without_a_gpu_with_its_plugin_or_if_the_cpu_is_asked_for(choose):
    assert choose() == ("cpu", "")
    assert choose("cpu", ["nvidia0"]) == ("cpu", "")
    assert choose(None, ["nvidia0"], ["jax-cuda12-plugin", "nvidia-cudnn-cu12"]) == ("", "")


def test_torchs_cudnn_over_jaxs_is_named(choose):
    packages = "jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"
    assert "both CUDA 12 and CUDA 13" in choose(None, ["nvidia0"], packages)[1]
