import importlib.metadata
import os
import sys
from unittest import mock

import pytest

from omnistvg_jax.cli import platforms


@pytest.fixture
def choose(tmp_path, monkeypatch, caplog):
    """Runs `select_platforms` on a made-up machine, before JAX is imported."""

    def run(requested=None, devices=(), packages=()):
        for name in devices:
            (tmp_path / name).touch()
        plugins = [name for name in packages if "plugin" in name]
        monkeypatch.setattr(platforms, "_DEVICES", tmp_path)
        monkeypatch.setattr(platforms, "_installed", packages.__contains__)
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
        monkeypatch.setattr(platforms._log, "handlers", [caplog.handler])
        monkeypatch.setenv("JAX_PLATFORMS", requested or "")
        platforms._warn_if_gpu_unusable.cache_clear()
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "jax")
            platforms.select_platforms()
        return os.environ["JAX_PLATFORMS"], caplog.text

    return run


@pytest.mark.parametrize(
    ("requested", "chosen"), [("cuda", "cuda,cpu"), ("tpu", "tpu,cpu"), ("cpu,cuda", "cpu,cuda")]
)
def test_the_cpu_backend_stays_behind_the_accelerator(choose, requested, chosen):
    assert choose(requested) == (chosen, "")


def test_a_jax_that_is_already_imported_gets_the_cpu_backend_too(monkeypatch):
    jax = mock.Mock(**{"config.jax_platforms": "cuda"})
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    with mock.patch.dict(sys.modules, jax=jax):
        platforms.select_platforms()
    jax.config.update.assert_called_once_with("jax_platforms", "cuda,cpu")


def test_a_gpu_without_its_plugin_is_named(choose):
    chosen, said = choose(devices=["nvidia3"])
    assert chosen == "cpu" and "NVIDIA GPU" in said and "jax[cuda12]" in said


def test_nothing_is_said_without_a_gpu_with_its_plugin_or_if_the_cpu_is_requested_for(choose):
    assert choose() == ("cpu", "")
    assert choose("cpu", ["nvidia0"]) == ("cpu", "")
    assert choose(None, ["nvidia0"], ["jax-cuda12-plugin", "nvidia-cudnn-cu12"]) == ("", "")


def test_torchs_cudnn_over_jaxs_is_named(choose):
    packages = "jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"
    assert "both CUDA 12 and CUDA 13" in choose(None, ["nvidia0"], packages)[1]
