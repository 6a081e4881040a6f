import dataclasses
import json

import pytest

from omnistvg_jax import cli
from omnistvg_jax.benchmark import kernels
from omnistvg_jax.benchmark.throughput_model import StepCosts, Traffic, predict
from tests.training import runs

PROGRAM = """ENTRY %main (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %sum = (f32[8]{0}, bf16[2,3]{1,0}) all-reduce(%x, %y), to_apply=%add
  %start = (f32[8]{0}, f32[32]{0}) all-gather-start(%x), dimensions={0}
  %done = f32[32]{0} all-gather-done(%start)
  %part = f32[2]{0} reduce-scatter(%x), dimensions={0}
  ROOT %all-reduce.3 = f32[8]{0} negate(%x)
}
"""
COSTS = StepCosts(
    examples=4,
    step_seconds=0.1,
    host_matching_seconds=0.001,
    loading_seconds=0.001,
    save_blocks_seconds=0.5,
    save_seconds=1.0,
    checkpoint_steps=0,
    checkpoint_examples=6400,
    may_skip_saves=False,
    traffic={2: Traffic(2, 10**8 + 2 * 10**6), 4: Traffic(2, 10**8 + 4 * 10**6)},
)


def test_the_collectives_of_a_program_are_counted():
    assert kernels.collective_names(PROGRAM) == ["sum", "start", "done", "part"]
    assert kernels.count_ring_passes(PROGRAM, shards=4) == (4, 2 * 44 + 128 + 32)


def test_the_prediction_for_a_case_worked_by_hand():
    found = predict(COSTS, 16, bytes_per_second=1e10)
    ring = 15 * (2 * 5e-6 + 1.16e8 / 16 / 1e10)
    expected = {"collectives": ring, "matching": 0.007, "input": 0, "checkpoints": 0.005}
    assert found.lost_seconds == pytest.approx(expected)
    assert found.efficiency == pytest.approx(0.1 / (0.112 + ring))
    slow_loader = dataclasses.replace(COSTS, loading_seconds=0.01)
    assert predict(slow_loader, 16, 1e10).step_seconds == pytest.approx(8 * 4 * 0.01 + 0.005)
    slow_disk = dataclasses.replace(COSTS, save_seconds=70)
    assert predict(slow_disk, 16, 1e10).step_seconds == pytest.approx(70 / 100)
    skipping = predict(dataclasses.replace(slow_disk, may_skip_saves=True), 16, 1e10)
    assert skipping.lost_seconds["checkpoints"] == pytest.approx(0.05 * skipping.step_seconds)


def test_throughput_is_measured_on_one_and_two_devices(shapes, tmp_path, capsys):
    flags = runs.train_command(shapes, tmp_path, train__batch_size=2)[1:]
    assert cli.main(["scaling", "--throughput", *flags]) == 0
    printed = capsys.readouterr().out
    assert "They are simulated" in printed and "A prediction, not a measurement" in printed
    assert not any(tmp_path.glob(".checkpoint*"))
    stored = json.loads((tmp_path / "throughput.json").read_text())
    strong, weak = (stored["measured"][name] for name in ("strong", "weak"))
    sizes = [(x["devices"], x["batch_size"]) for x in strong + weak]
    assert sizes == [(1, 2), (2, 2), (1, 1), (2, 2)]
    assert weak[0]["shares"]["collectives"] == 0 < weak[1]["shares"]["collectives"]
    gradients = 4 * (512 + 1) * 16  # The bytes of the one trained layer, which go round twice.
    assert weak[0]["traffic"]["bytes"] == 0
    assert weak[1]["traffic"]["bytes"] == pytest.approx(2 * gradients, rel=0.01)
    assert [x["chips"] for x in stored["predicted"]] == [8, 16, 32, 64, 128, 256]
