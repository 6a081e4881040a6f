"""The default compilation cache, in processes that have none of the tests' own settings for it."""

import os
import subprocess
import sys

import pytest

from tests import helpers

# cuDNN's attention is partitioned in this way.
PROGRAM = """
import sys, jax
from jax.experimental.custom_partitioning import custom_partitioning
from omnistvg_jax.cli import arguments, process

process.start(arguments.parse(["eval", "--workdir=none", *sys.argv[1:]]))
rows = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), "x"), jax.P("x"))

@custom_partitioning
def doubled(x):
    return 2 * x

doubled.def_partition(
    lambda mesh, *_: (mesh, lambda x: 2 * x, rows, (rows,)), sharding_rule="i -> i"
)

@jax.jit
def program(x):
    return doubled(x)

assert program(jax.device_put(jax.numpy.ones(4), rows)).sum() == 8
"""


@pytest.fixture
def start(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    return lambda *flags: subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *flags],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_a_custom_partitioned_program_is_kept_once(start, tmp_path):
    for _ in range(2):
        helpers.finish(start())
    assert len(list(tmp_path.glob("omnistvg_jax/jit_program-*-cache"))) == 1
