"""Tests run on two simulated CPU devices, contact no service and share one tiny trained run."""

import os
import pathlib

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="2",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
)

import hypothesis
import jax
import pytest

from omnistvg_jax import cli, settings
from tests import helpers

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["TFDS_DATA_DIR"] = str(tmp_path_factory.mktemp("tfds"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", compiled)


@pytest.fixture(scope="session")
def shared():
    folder = pathlib.Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real videos and reference scores in ../shared")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Eight training and eight test videos. Tests that change them take a copy."""
    folder = tmp_path_factory.mktemp("data") / "moving shapes"
    assert cli.main(["generate", str(folder), "--videos", "8", "--seed", "3"]) == 0
    return folder


@pytest.fixture
def config(shapes):
    return settings.override(helpers.tiny_config(), {"data.source": str(shapes)})


@pytest.fixture(scope="session")
def run(tmp_path_factory, shapes):
    """The workdir of a short run, which has been evaluated."""
    workdir = tmp_path_factory.mktemp("run")
    assert cli.main(helpers.train_command(shapes, workdir)) == 0
    return workdir
