"""What is handed to `jax.distributed.initialize` on made-up machines. Nothing is contacted."""

import os

import jax
import pytest

from omnistvg_jax.cli import arguments, clusters, platforms
from omnistvg_jax.core.errors import UserError

SRUN = {
    "SLURM_STEP_NODELIST": "n[1-3]",
    "SLURM_NTASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
}
MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}


@pytest.fixture
def join(tmp_path, monkeypatch):
    def run(environment, *flags, gpus=0, pci=None):
        for gpu in range(gpus):
            (tmp_path / f"nvidia{gpu}").touch()
        if pci:
            (tmp_path / "0").mkdir()
            for name, value in zip(("vendor", "device"), pci, strict=True):
                (tmp_path / "0" / name).write_text(f"{value}\n")
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(platforms, "_DEVICES", tmp_path)
            patch.setattr(platforms, "_PCI", tmp_path)
            patch.setattr(os, "environ", environment)
            patch.setattr(jax.config, "update", lambda *_: None)
            patch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
            clusters.join(arguments.parse(["train", "--config=omnitube", *flags]))
        return calls[0] if calls else None

    return run


@pytest.mark.parametrize(
    ("environment", "pci"),
    [
        ({}, None),
        ({}, ("0x1ae0", "0x0042")),  # A Google VM's network card.
        ({"SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}, None),  # A batch script, without srun.
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (SRUN | {"OMNISTVG_DISTRIBUTED": "0"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, ("0x1ae0", "0x0063")),
        ({"JAX_PLATFORMS": "cpu"}, ("0x1ae0", "0x0063")),
    ],
)
def test_a_single_process_joins_nothing(join, environment, pci):
    assert join(environment, pci=pci) is None


@pytest.mark.parametrize(
    ("environment", "method"), [({}, "gcetpu"), ({"TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu")]
)
def test_a_pod_is_known_by_its_chips(join, environment, method):
    assert join(environment, pci=("0x1ae0", "0x005e")) == {"cluster_detection_method": method}


@pytest.mark.parametrize(
    ("place", "gpus"),
    [
        ({"SLURM_NODEID": "1", "SLURM_LOCALID": "1"}, [4, 5, 6, 7]),
        ({"SLURM_NODEID": "2"}, []),  # All of them.
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "3"}, []),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "2,3"}, [1]),
    ],
)
def test_slurms_tasks_share_their_nodes_gpus(join, place, gpus):
    assert join(SRUN | place, gpus=8) == {
        "cluster_detection_method": "slurm",
        "local_device_ids": gpus,
    }


@pytest.mark.parametrize(
    ("job", "host"),
    [
        ({"OMPI_MCA_orte_hnp_uri": "15.0;tcp://192.0.2.1,192.0.2.2:349"}, "192.0.2.1"),
        ({"OMPI_MCA_orte_hnp_uri": "15.0;tcp6://[2001:db8::1,2001:db8::2]:349"}, "[2001:db8::1]"),
        ({"PMIX_NAMESPACE": "prterun-gpu-1-7891@1"}, "gpu-1"),
        (
            {"PMIX_NAMESPACE": "prterun-gpu-1-7891@1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
            "127.0.0.1",
        ),
    ],
)
def test_open_mpi_4_and_5_name_the_first_host_even_under_slurm(join, job, host):
    options = join(SRUN | MPI | job)
    assert options["coordinator_address"].rpartition(":")[0] == host
    assert (options["num_processes"], options["process_id"]) == (2, 1)
    assert bool(options["coordinator_bind_address"]) == (host == "127.0.0.1")


def test_the_flags_have_the_last_word(join):
    assert join(SRUN, "--no-distributed") is None
    assert join(SRUN | {"OMNISTVG_DISTRIBUTED": "0"}, "--distributed")
    with pytest.raises(UserError, match="found no TPU pod"):
        join({}, "--distributed")
