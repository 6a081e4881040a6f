import pytest

from omnistvg_jax import cli
from tests.training import runs


@pytest.fixture(scope="session")
def linear_run(shapes, tmp_path_factory):
    """The workdir of an evaluated run of `runs.train_command`. Tests that change it take a copy."""
    workdir = tmp_path_factory.mktemp("linear") / "run"
    assert cli.main(runs.train_command(shapes, workdir, train__then_evaluate=True)) == 0
    return workdir
