"""Tests run on two simulated CPU devices, contact no service and share one tiny trained run."""

import gc
import importlib.metadata
import logging
import os
import pathlib
import shutil
import subprocess
import sys

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="2",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    GRADIO_ANALYTICS_ENABLED="False",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_META="true",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    # Compiling takes most of the time, as the models are tiny.
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    TOKENIZERS_PARALLELISM="false",
    GLOO_SOCKET_IFNAME="lo",
    OMNISTVG_DISTRIBUTED="0",
    OMNISTVG_WEIGHTS_MIRROR="file:///nowhere",  # No request is made for such an address.
)
# The commands would add such flags halfway through, and they are part of the cache's keys.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_backend_extra_options=xla_cpu_disable_loop_unrolling"
)
if importlib.metadata.version("jaxlib").startswith("0.10."):  # An unknown flag would be fatal.
    os.environ["XLA_FLAGS"] += (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_cpu_experimental_ynn_fusion_type=-reduce"
    )

import filelock
import huggingface_hub.constants
import hypothesis
import jax
import pytest
from playwright import sync_api

from omnistvg_jax import cli, settings
from omnistvg_jax.core import downloads
from tests import bucket as mock_bucket
from tests import helpers, sources, tiny_models

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50
)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(200_000)  # Tracing makes many objects, and the libraries hold millions.


# Groups of tests that start first, so that neither worker ends alone.
LONGEST = "alone", "run", "test_paper_recipe", "test_notebooks", "test_release"


def group_of(item):
    """The tests of a shared run, or else of a file, go to the worker that has their programs."""
    runs = (name for name in ("alone", "run", "moments_run") if name in item.fixturenames)
    return next(runs, item.path.stem)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if "owlvit" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: (*LONGEST, group_of(item)).index(group_of(item)))


def common_folder(tmp_path_factory):
    """A temporary folder that all the workers of this test run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


def made_once(tmp_path_factory, name, command):
    """The folder that `command(folder)` fills, in whichever worker first needs it."""
    folder = common_folder(tmp_path_factory) / "made" / name
    folder.parent.mkdir(exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (done := folder.with_suffix(".done")).exists():
            assert cli.main(command(folder)) == 0
            done.touch()
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["TFDS_DATA_DIR"] = str(common_folder(tmp_path_factory) / "tfds")
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # Downloads are kept.
    os.environ["XDG_CACHE_HOME"] = str(common_folder(tmp_path_factory) / "cache")
    compiled = str(common_folder(tmp_path_factory) / "compiled")
    compiled = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", compiled)
    jax.config.update("jax_compilation_cache_dir", compiled)


@pytest.fixture(autouse=True)
def no_real_data_set(monkeypatch):
    real, real_size = huggingface_hub.HfApi.dataset_info, downloads.remote_size

    def listed(api, *arguments, **options):
        assert api.endpoint.startswith("http://127.0.0.1:"), "use the fixture `served`"
        return real(api, *arguments, **options)

    def sized(url, *arguments):
        assert url.startswith("http://127.0.0.1:"), "use the fixture `served`"
        return real_size(url, *arguments)

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", listed)
    monkeypatch.setattr(downloads, "remote_size", sized)


@pytest.fixture(scope="session")
def shared():
    folder = pathlib.Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real videos and reference scores in ../shared")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Eight training and eight test videos. Tests that change them take a copy."""
    return made_once(
        tmp_path_factory,
        "moving shapes",
        lambda folder: ["generate", str(folder), "--videos", "8", "--seed", "3"],
    )


@pytest.fixture
def config(shapes):
    return settings.override(helpers.tiny_config(), {"data.source": str(shapes)})


@pytest.fixture(scope="session")
def run(tmp_path_factory, shapes):
    """The workdir of a short run, which has been evaluated."""
    return made_once(tmp_path_factory, "run", lambda folder: helpers.train_command(shapes, folder))


@pytest.fixture(scope="session")
def moments_run(tmp_path_factory):
    """The workdir of a short run of RGTR on generated features, which has been evaluated."""
    return made_once(tmp_path_factory, "moments", helpers.moments_command)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A folder with a tiny CLIP of random weights, as transformers saves one."""
    return tiny_models.save_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def owlvit():
    """The name of the real detector."""
    return helpers.downloaded("google/owlvit-base-patch32")


@pytest.fixture(scope="session")
def siglip(owlvit):
    """The name of the real image-text model, which goes with that detector."""
    return helpers.downloaded("google/siglip2-base-patch16-224")


@pytest.fixture(scope="session")
def smolvlm():
    """The name of the real vision-language model."""
    return helpers.downloaded("HuggingFaceTB/SmolVLM2-500M-Video-Instruct")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "runs", "build", "*.pth", "*.egg-info", "BOSTVG")
    source = shutil.copytree(pathlib.Path(__file__).parents[1], folder / "source", ignore=left_out)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, source], check=True
    )
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    with mock_bucket.serve(tmp_path_factory.mktemp("bucket"), monkeypatch) as objects:
        yield objects


@pytest.fixture
def served(tmp_path_factory, monkeypatch):
    """Everything is downloaded from this server's `folder`, into empty caches."""
    caches = tmp_path_factory.mktemp("caches")
    with sources.serve(tmp_path_factory.mktemp("served")) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(caches / "hub"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(caches))
        monkeypatch.setenv("XDG_CACHE_HOME", str(caches))
        monkeypatch.setenv("OMNISTVG_WEIGHTS_MIRROR", server.url)
        yield server


@pytest.fixture
def ffmpeg():
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    return lambda *words: subprocess.run(["ffmpeg", "-v", "error", *map(str, words)], check=True)


@pytest.fixture
def browser():
    """A browser page. Afterwards it checks that no script failed and no other host was asked."""
    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_api.sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=program, args=flags).new_page()
        sync_api.expect.set_options(timeout=30_000)
        faults, local = [], ("file:", "data:", "blob:", "http://127.0.0.1:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
        yield page
    assert faults == []


@pytest.fixture
def warnings(caplog, monkeypatch):
    """A function that returns the package's warnings so far, whether or not a command ran."""
    log = logging.getLogger("omnistvg_jax")
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
