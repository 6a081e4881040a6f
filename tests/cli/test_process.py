"""The default compilation cache, in a process that has none of the tests' settings for it."""

import os
import subprocess
import sys

# cuDNN's attention is partitioned in this way. Each copy puts another address in the program.
PROGRAM = """
import jax, numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from omnistvg_jax.cli import arguments, process
from omnistvg_jax.ops.matching import match_on_host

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

for _ in range(2):  # The second round reads the program from disk.
    jax.clear_caches()
    assert jax.jit(match_on_host)(np.eye(2), np.ones(2, bool)).tolist() == [1, 0]
"""


def test_programs_with_custom_partitioning_or_the_host_matcher_get_one_entry(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    assert len(list(tmp_path.glob("omnistvg_jax/jit_program-*-cache"))) == 1
    assert len(list(tmp_path.glob("omnistvg_jax/jit_match_on_host-*-cache"))) == 1
