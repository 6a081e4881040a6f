import contextlib
import importlib.util
import json
import re

import jax
import pytest

from omnistvg_jax import cli, tasks
from omnistvg_jax.benchmark import gpus, kernels, planning
from omnistvg_jax.cli import platforms
from tests import helpers


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the extra 'tpu'")
def test_a_plan_gathers_parameters_but_neither_frames_nor_costs():
    fields = helpers.TINY | {"train.batch_size": 16, "data.max_frames": 7, "parallel.fsdp": 2}
    command = ["plan", "--config=omnitube:demo", "--tpu=v5e:2x4", "--json"]
    [output] = helpers.finish(helpers.spawn([*command, *helpers.flags(**fields)]))
    plan = json.loads(output)
    assert (plan["chips"], plan["videos_per_device"], plan["fits"]) == (8, 2, True)
    assert 1e5 < plan["bytes_per_device"] < 1e9 and plan["flops_per_step"] > 1e6
    # Frames and costs have an axis of 7 frames, and no parameter's first two axes are (16, 7).
    assert plan["gathered_shapes"]
    assert not [s for s in plan["gathered_shapes"] if "[16,7," in s or "[16,1,7," in s]


def test_nor_does_the_same_step_on_cpu_devices(monkeypatch):
    """This needs no libtpu."""
    monkeypatch.setattr(planning, "_tpu_devices", lambda _: jax.devices())
    config = helpers.tiny_config(
        **helpers.LEAN, train__batch_size=6, data__max_frames=7, parallel__fsdp=2
    )
    plan = planning.plan_tpu(tasks.for_config(config).model, "v5e:1x2")
    assert (plan["chips"], plan["videos_per_device"]) == (2, 3)
    of_videos = [s for s in plan["gathered_shapes"] if re.search(r"\[(6|2,3),", s)]
    assert len(of_videos) < len(plan["gathered_shapes"])
    # A CPU gathers the scores that it ranks, which have at most three axes.
    assert not [s for s in of_videos if s.count(",") > 2]


@pytest.mark.parametrize("tpu", ["v5e", "v9:2x2", "v4:2x2", "v5e:0x4"])
def test_a_slice_that_cannot_exist_is_refused(tpu, capsys):
    assert cli.main(["plan", "--config=omnitube:demo", f"--tpu={tpu}"]) == 1
    assert "takes a slice such as" in capsys.readouterr().err


@pytest.mark.skipif(platforms.is_cpu_only(), reason="needs the extra 'cuda' or 'cuda13'")
@pytest.mark.parametrize(("card", "dtype"), [("H100", "bfloat16"), ("t4", "float32")])
def test_a_gpu_plan_counts_the_program_that_it_dumps(card, dtype, tmp_path):
    command = ["plan", "--config=omnitube:demo", f"--gpu={card}", "--frames=3", "--json"]
    flags = f"--dump={tmp_path / 'step.txt'}", *helpers.flags(**helpers.TINY, model__dtype="auto")
    plan = json.loads(helpers.finish(helpers.spawn([*command, *flags]))[0])
    assert (plan["dtype"], plan["videos_per_device"], plan["fits"]) == (dtype, 3, True)
    listed = kernels.parse_kernels((tmp_path / "step.txt").read_text())
    assert plan["kernels"] == sum(kernel.launches for kernel in listed) > 100
    assert all(plan["parts"]["encoder"].values()) and "does not fit" not in planning.format_plan(
        plan
    )


def test_the_gpus_arithmetic_needs_no_compiler_of_its_own(monkeypatch, capsys):
    """A CPU's program stands in."""
    monkeypatch.setattr(gpus.Card, "devices", lambda _: jax.devices()[:1])
    monkeypatch.setattr(gpus.Card, "capacity", 1000)
    flags = helpers.flags(
        **helpers.TINY | helpers.LEAN | {"train.accumulate": 1, "model.remat": False}
    )
    assert cli.main(["plan", "--config=omnitube:demo", "--gpu=t4", "--frames=2", *flags]) == 0
    said = capsys.readouterr().out
    assert "3 x 2 frames" in said and "not a measurement" in said and "does not fit" in said
    assert re.search(r"^encoder +[1-9]", said, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "said"),
    [([], "either"), (["--gpu=h10"], "h100"), (["--tpu=v5e:2x4", "--dump=a"], "goes with --gpu")],
)
def test_a_plan_needs_one_known_target(flags, said, capsys):
    with contextlib.suppress(SystemExit):  # argparse's refusal.
        assert cli.main(["plan", "--config=omnitube:demo", *flags]) == 1
    assert said in capsys.readouterr().err
