"""The same config gives the same training however the devices and hosts share it."""

import json
import shutil
import signal

import chex
import pytest

from omnistvg_jax import cli
from omnistvg_jax.formats import weight_files as files
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.report.history import read_history
from tests import helpers, sources
from tests.training import runs, test_recovery

pytestmark = pytest.mark.slow


def command(shapes, workdir, build=helpers.train_command, **fields):
    """Five videos a step and three to validate on divide among no number of devices here."""
    common = {"train__steps": 10, "train__batch_size": 5, "train__log_every": 1}
    common |= {"data__val_fraction": 0.375, "train__then_evaluate": False}
    common |= {"train__statistics_every": 10}
    return build(shapes, workdir, **common | fields)


@pytest.fixture(scope="module")
def alone(shapes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    helpers.finish(helpers.spawn(command(shapes, workdir, train__then_evaluate=True), devices=1))
    assert len(set(helpers.losses(workdir))) == 10
    return workdir


@pytest.mark.parametrize(
    "fields",
    [
        {"parallel__fsdp": 2, "model__remat": True, "matcher": "host"},
        {"parallel__mode": "pmap", "train__accumulate": 2},
    ],
    ids=str,
)
def test_four_devices_train_as_one_does(alone, shapes, tmp_path, fields):
    [output] = helpers.finish(helpers.spawn(command(shapes, tmp_path, **fields), devices=4))
    assert "on 4 x cpu" in output
    ours, expected = (read_history(folder)[-1]["val/loss"] for folder in (tmp_path, alone))
    assert ours == pytest.approx(expected, rel=1e-3)
    assert helpers.losses(tmp_path) == pytest.approx(helpers.losses(alone), rel=1e-3)


def assert_same_run(workdir, alone):
    assert helpers.losses(workdir) == pytest.approx(helpers.losses(alone), rel=1e-3)
    ours, expected = (read_history(folder)[-1] for folder in (workdir, alone))
    assert ours["val/loss"] == pytest.approx(expected["val/loss"], rel=1e-3)
    for name in ("noise/variance", *(name for name in expected if "update_ratio" in name)):
        assert ours[name] == pytest.approx(expected[name], rel=2e-2)
    assert ours["val/m_tIoU"] == pytest.approx(expected["val/m_tIoU"])
    ours, expected = (json.loads((f / "eval/metrics.json").read_text()) for f in (workdir, alone))
    assert ours["strict"]["all"] == pytest.approx(expected["strict"]["all"], abs=0.1)


def test_two_hosts_train_with_pmap_and_evaluate_as_one_does(alone, shapes, tmp_path):
    fields = {"parallel__mode": "pmap", "matcher": "host"}
    hosts = helpers.spawn_hosts(command(shapes, tmp_path, train__then_evaluate=True, **fields))
    first, second = helpers.finish(*hosts)
    assert "on 2 x cpu" in first and "Report" in first and "Report" not in second
    assert_same_run(tmp_path, alone)


def test_two_hosts_that_share_only_a_bucket_do_so_too(alone, shapes, bucket, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    source, data = shutil.copytree(shapes, tmp_path / "source"), "gs://bucket/data"
    flags = helpers.flags(**helpers.LEAN, data__source=source, data__prepared_dir=data)
    helpers.finish(helpers.spawn(["prepare", "--config=omnitube:demo", *flags]))
    for folder in (source, bucket.parents[1] / "home"):
        shutil.rmtree(folder)

    fields = {"train__then_evaluate": True, "parallel__fsdp": 2, "data__prepared_dir": data}
    first, second = helpers.finish(
        *helpers.spawn_hosts(command(source, "gs://bucket/run", **fields))
    )
    assert "on 2 x cpu" in first and "Report: gs://" in first and "Report" not in second
    assert_same_run(bucket / "run", alone)
    assert any(bucket.glob("run/compiled/*"))

    helpers.finish(helpers.spawn(["export", "--workdir=gs://bucket/run", "gs://bucket/a"]))
    helpers.finish(helpers.spawn(["export", "--workdir=gs://bucket/a", tmp_path / "b"]))
    there, here = (files.read(f / "model.safetensors") for f in (bucket / "a", tmp_path / "b"))
    chex.assert_trees_all_equal(there, here)


def test_a_signal_to_one_host_saves_on_both(alone, shapes, tmp_path):
    fields = {"train__steps": 5000, "train__eval_every": 5000, "parallel__fsdp": 2}
    hosts = helpers.spawn_hosts(command(shapes, tmp_path, **fields))
    helpers.wait_for(lambda: len(read_history(tmp_path)) > 2, hosts[0])
    hosts[1].send_signal(signal.SIGHUP)
    outputs = helpers.finish(*hosts, status=129)
    step = Checkpoints(tmp_path / "checkpoints").choose("latest")
    assert all(f"Saved step {step} on SIGHUP" in output for output in outputs)


def test_a_continued_run_stops_on_a_signal_before_its_first_step(alone, shapes, tmp_path):
    workdir = shutil.copytree(alone, tmp_path / "run", ignore=shutil.ignore_patterns("train.log"))
    hosts = helpers.spawn_hosts(command(shapes, workdir, train__steps=5000))
    helpers.wait_for((workdir / "train.log").exists, hosts[0])
    for host in hosts:
        host.send_signal(signal.SIGTERM)
    helpers.finish(*hosts, status=-signal.SIGTERM)
    assert Checkpoints(workdir / "checkpoints").choose("latest") == 10


def test_two_hosts_set_a_damaged_checkpoint_aside_together(alone, shapes, tmp_path):
    workdir = shutil.copytree(alone, tmp_path / "run")
    damaged = shutil.copytree(workdir / "checkpoints/10", workdir / "checkpoints/11")
    for path in damaged.glob("frozen/ocdbt*/d/*"):
        path.write_bytes(b"")
    hosts = helpers.spawn_hosts(command(shapes, workdir, train__steps=11, parallel__fsdp=2))
    first, second = helpers.finish(*hosts)
    assert "11.1.bak" in first and "from step 10" in first and "Traceback" not in first + second
    assert Checkpoints(workdir / "checkpoints").choose("latest") == 11


def test_hosts_with_empty_disks_share_the_work_and_outlive_the_first(shapes, served, tmp_path):
    alone = tmp_path / "alone"
    linear = {"build": runs.train_command, "model__width": 24, "train__then_evaluate": True}
    assert cli.main(command(shapes, alone, **linear)) == 0
    total = sum(path.stat().st_size for path in sources.publish(shapes, served.folder).iterdir())

    def start(homes, **fields):
        job = {"SLURM_STEP_NODELIST": "a", "SLURM_NTASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "3"}
        job |= {"JAX_COORDINATOR_PORT": str(helpers.free_port()), "OMNISTVG_DISTRIBUTED": ""}
        asked = command("BOSTVG", "run", **linear, **fields)
        return [
            helpers.spawn_at(tmp_path / home, asked, **job, SLURM_PROCID=str(index))
            for index, home in enumerate(homes)
        ]

    outputs = helpers.finish(*start("abb", parallel__fsdp=3))
    assert "on 3 x cpu" in outputs[0] and total <= served.sent < total + 10
    assert all("Decoding: 100%" in output for output in outputs)
    assert_same_run(tmp_path / "a/run", alone)
    assert helpers.losses(tmp_path / "b/run") == helpers.losses(tmp_path / "a/run")
    assert any(tmp_path.glob("a/run/compiled/*"))

    served.asked.clear()
    first, *_ = helpers.finish(*start("cbb", train__steps=11))
    assert "from step 10" in first and "Decoding" not in first and not served.asked
    assert helpers.losses(tmp_path / "c/run")[:-1] == helpers.losses(tmp_path / "a/run")


def test_two_hosts_with_their_own_disks_save_a_bad_step_and_fork_past_it(shapes, tmp_path, capsys):
    (file := tmp_path / "planted.py").write_text(test_recovery.PLANTED)
    train, _, _, *flags = runs.train_command(shapes, "", train__max_skipped=1, parallel__fsdp=2)

    def start(name, *others):
        common = f"--coordinator=127.0.0.1:{helpers.free_port()}", "--num_processes=2", *flags
        for host in range(2):
            own = [f"--workdir={{}}/{name}", f"--process_id={host}", *others]
            own = [flag.format(tmp_path / str(host)) for flag in own]
            yield helpers.spawn([train, f"--config={file}", *common, *own], devices=1)

    outputs = helpers.finish(*start("run"), status=1)
    assert all("--fork=" in output and "Traceback" not in output for output in outputs)
    assert cli.main(["replay", f"--workdir={tmp_path}/1/run", "--trust-code"]) == 1
    assert "the cause is in the loss" in capsys.readouterr().out
    file.write_text(test_recovery.PLANTED.replace("< 24", "< 99"))
    helpers.finish(*start("fork", "--fork={}/run"))
    assert runs.saved_steps(tmp_path / "1/fork") == [20, 40]


def test_a_fault_on_one_host_stops_both_with_its_message(shapes, tmp_path):
    common = f"--coordinator=127.0.0.1:{helpers.free_port()}", "--num_processes=2"
    (tmp_path / "file").touch()
    hosts = [
        helpers.spawn(
            [*command(shapes, tmp_path / name / "run"), *common, f"--process_id={host}"], 1
        )
        for host, name in enumerate(["folder", "file"])
    ]
    first, second = helpers.finish(*hosts, status=1)
    assert "error: Host 1: " in first and "Traceback" not in first + second


@pytest.mark.parametrize("fields", [{"parallel__mode": "pmap"}, {"parallel__fsdp": 2}], ids=str)
def test_rgtr_contrasts_the_whole_batch_in_every_mode(moments_run, tmp_path, fields):
    short = {"train.steps": 1, "train__then_evaluate": False}
    [output] = helpers.finish(
        helpers.spawn(helpers.moments_command(tmp_path, **short, **fields), 4)
    )
    assert "on 4 x cpu" in output
    ours, expected = (read_history(folder)[0] for folder in (tmp_path, moments_run))
    for name in ("loss", "loss/align", "gradient_norm/text", "gradient_norm/video"):
        assert ours[name] == pytest.approx(expected[name], rel=1e-3)
