import importlib.metadata
import json
import os
import subprocess
import sys

import jax
import pytest

from omnistvg_jax import cli, tasks
from omnistvg_jax.benchmark import doctor, gradients, machine
from omnistvg_jax.networks import attention_kernels, cudnn_check
from omnistvg_jax.training.parallel import TrainStep
from tests import helpers

WITHOUT_DATA_LIBRARIES = (
    "import sys; sys.modules.update(dict.fromkeys(['tensorflow_datasets', 'grain', 'av']));"
    "from omnistvg_jax.cli import main; sys.exit(main())"
)


@pytest.fixture(autouse=True)
def usual_emitters(monkeypatch):
    """The older ones, which the tests choose for their speed, go wrong where nothing is fused."""
    if "xla_cpu_use_fusion_emitters" in os.environ.get("XLA_FLAGS", ""):
        monkeypatch.setitem(gradients._UNOPTIMISED, "xla_cpu_use_fusion_emitters", True)
        jax.devices()  # This process has now read the flags, and a new one gets none.
        monkeypatch.delenv("XLA_FLAGS")


@pytest.mark.slow
def test_this_machine_passes_without_the_data_libraries(tmp_path):
    command = [
        sys.executable,
        "-c",
        WITHOUT_DATA_LIBRARIES,
        "doctor",
        "--quick",
        "--json",
        tmp_path / "a",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "a").read_text())
    assert found["passed"] and found["checks"]["software"]["jax"] == jax.__version__
    assert found["checks"]["a small OmniTube's loss and gradients"]["arrays"] > 100


def test_a_wrong_gradient_fails_it_and_the_other_checks_go_on(tmp_path, monkeypatch, capsys):
    explicit, faults = attention_kernels.explicit, [0.05]

    def wrong_at_first(query, key, *others):
        """The first call has a gradient of the keys that is 5% too large."""
        error = faults.pop() if faults else 0
        return explicit(query, key + error * (key - jax.lax.stop_gradient(key)), *others)

    monkeypatch.setattr(attention_kernels, "explicit", wrong_at_first)
    monkeypatch.setattr(cudnn_check, "CASES", ["with padding"])
    report, seen = tmp_path / "a.json", []
    monkeypatch.setattr(
        gradients, "check_model", lambda *_: seen.append(json.loads(report.read_text())) or 1 / 0
    )
    assert cli.main(["doctor", "--quick", f"--json={report}"]) == 1
    found = json.loads(report.read_text())
    check = found["checks"]["explicit attention with padding"]
    assert (check["passed"], check["in"], found["passed"]) == (False, "key/kernel", False)
    assert check["largest_error"] == pytest.approx(0.05, rel=0.01)
    assert "FAILED: explicit attention with padding" in capsys.readouterr().out
    assert not seen[0]["finished"] and "explicit attention with padding" in seen[0]["checks"]
    assert "ZeroDivisionError" in found["checks"]["a small RGTR's loss and gradients"]["error"]


@pytest.mark.slow
def test_a_wrong_gradient_of_one_small_array_in_a_model_is_found(monkeypatch):
    correct, path = TrainStep.gradients, "temporal_decoder/inside_head/layer_0/bias"

    def wrong(*arguments):
        result = correct(*arguments)
        return result.replace(gradients=result.gradients | {path: 1.05 * result.gradients[path]})

    monkeypatch.setattr(TrainStep, "gradients", wrong)
    frozen = "('app*', 'text*', 'enc*', 'anchor*', 'spatial*', 'word*', 'temporal_decoder/layer*')"
    config = helpers.tiny_config(**helpers.LEAN | {"optimizer.frozen": frozen})
    check = gradients.check_model(tasks.for_config(config).model, 3)
    assert not check["passed"] and check["in"] == path and check["loss_error"] < 1e-5


@pytest.mark.slow
def test_the_trial_learns_in_bfloat16_and_restores(monkeypatch):
    model = tasks.for_config(helpers.tiny_config(**helpers.LEAN)).model
    monkeypatch.setattr(doctor, "_small_model", lambda _: model)
    assert doctor._check_training()["passed"]


@pytest.mark.slow
def test_a_step_is_timed_by_part():
    check = doctor._time_step("rgtr:demo", 8, 2)
    assert check["passed"] and not check["remat"] and check["parts"]["encoder"]["gflop"] > 0


def test_a_plugin_of_another_version_is_named():
    versions = {"jaxlib": "0.10.2", "jax-cuda12-plugin": "0.10.2", "jax-cuda12-pjrt": "0.9.0"}
    faults = machine.mismatches(versions | {"libtpu": "0.0.1"})
    assert [fault.split()[0] for fault in faults] == ["jax-cuda12-pjrt", "libtpu"]


def test_the_faulty_fusion_is_off_for_a_model_and_for_a_command():
    """XLA reads its flags once, so each case needs a new process."""
    check = "print(gradients.check_reductions()['passed']);"
    start = "from omnistvg_jax.core import xla_workarounds as workarounds;"
    start += "from omnistvg_jax.benchmark import gradients;"
    no_options = "workarounds.compiler_options = lambda _: {};"
    environment = os.environ | {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}

    def run(program):
        command = [sys.executable, "-c", start + program]
        return subprocess.check_output(command, env=environment, text=True).split()

    with_options, control = run(check + no_options + check)
    assert with_options == "True"
    assert control == "False" or importlib.metadata.version("jaxlib") != "0.10.2"
    assert run("workarounds.set_xla_flags();" + no_options + check) == ["True"]
