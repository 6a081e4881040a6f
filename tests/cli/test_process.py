"""The default compilation cache, in a process that has none of the tests' settings for it."""

import os
import subprocess
import sys

# cuDNN's attention is partitioned in this way. Each copy puts another address in the program.
PROGRAM = """
import jax, numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from omnistvg_jax.cli import arguments, process

process.start(arguments.parse(["eval", "--workdir=none"]))
rows = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), "x"), jax.P("x"))

def build():
    doubled = custom_partitioning(lambda x: 2 * x)
    doubled.def_partition(
        lambda mesh, *_: (mesh, lambda x: 2 * x, rows, (rows,)), sharding_rule="i -> i"
    )

    def program(x):
        return doubled(x)

    return jax.jit(program)

for program in [build(), build()]:
    assert np.asarray(program(jax.device_put(np.ones(4), rows))).sum() == 8
"""


def test_two_copies_of_a_custom_partitioned_program_share_one_cache_entry(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    assert len(list(tmp_path.glob("omnistvg_jax/jit_program-*-cache"))) == 1
