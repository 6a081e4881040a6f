import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from omnistvg_jax import cli
from omnistvg_jax.benchmark import profiling
from tests import helpers

FLAGS = ["--config=omnitube:demo", *helpers.flags(**helpers.TINY | helpers.LEAN)]


def test_flops_are_counted_by_part_for_a_strided_convolution_and_its_gradients():
    def loss(image, kernel, matrix):
        with jax.named_scope("backbone"):
            features = jax.lax.conv(image, kernel, (2, 2), "SAME")
        return jax.jit(jnp.matmul)(features, matrix).sum()

    arrays = jnp.ones((1, 3, 8, 8)), jnp.ones((5, 3, 3, 3)), jnp.ones((4, 7))
    forward = {"backbone": 2 * 5 * 4 * 4 * 3 * 3 * 3, "other": 2 * 5 * 4 * 4 * 7}
    assert profiling.flops(jax.make_jaxpr(loss)(*arrays).jaxpr, ["backbone"]) == forward
    both = profiling.flops(
        jax.make_jaxpr(jax.value_and_grad(loss, (0, 1, 2)))(*arrays).jaxpr, ["backbone"]
    )
    assert both == {part: 3 * count for part, count in forward.items()}


@pytest.mark.slow
def test_the_steps_are_measured_without_the_data_libraries(tmp_path):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['tensorflow_datasets', 'grain', 'av']));"
        "from omnistvg_jax.cli import main; sys.exit(main())"
    )
    flags = ["bench", *FLAGS, "--frames=4", "--repeats=1", "--json", f"--trace={tmp_path}"]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert (results["videos"], results["frames"]) == (2, 4)
    assert results["train_gflop"] > results["infer_gflop"] > 0
    assert {"appearance", "encoder", "loss", "optimizer"} < results["parts"].keys()
    by_part = sum(part["gflop"] for part in results["parts"].values())
    assert by_part == pytest.approx(results["train_gflop"], rel=0.01)
    assert {"train_step_ms", "infer_ms", "compile_s", "peak_memory_gib"} < results.keys()
    assert any(tmp_path.rglob("*.xplane.pb"))


def test_the_pipeline_is_measured_on_the_configs_data(shapes, capsys):
    assert cli.main(["bench", *FLAGS, f"--config.data.source={shapes}", "--pipeline"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert 8 <= float(rows["frames_per_sample"]) <= 9 and rows["buckets"] == "[9]"
