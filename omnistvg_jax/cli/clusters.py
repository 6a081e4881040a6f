"""Joins the hosts of a Cloud TPU pod, a Slurm step or an Open MPI job.

Only environment variables and local devices tell whether there is a cluster. JAX's own detection
would ask a cloud metadata server wherever libtpu is installed.
"""

import argparse
import os
import re
import zlib
from typing import Any

import jax

from omnistvg_jax.cli import platforms
from omnistvg_jax.core.errors import UserError, first_line

_BY_HAND = "Name the hosts with --coordinator=HOST:PORT --num_processes=N --process_id=I"


def join(args: argparse.Namespace) -> None:
    """It must precede any use of a device."""
    if args.coordinator:
        options = _named(args.coordinator, args.num_processes, args.process_id)
    elif args.distributed is False or (not args.distributed and _is_switched_off()):
        return
    elif not (options := detect()):
        one_task = _whole("SLURM_NTASKS") or _whole("OMPI_COMM_WORLD_SIZE") or platforms.has_tpu()
        if not args.distributed or one_task:
            return
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise UserError(f"--distributed found no TPU pod, Slurm or Open MPI job. {_BY_HAND}.")
        options = {"cluster_detection_method": "k8s"}
    # That service would swallow SIGTERM outside the training loop, and knows no other signal.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot join the other hosts: {first_line(error)}. {_BY_HAND}, or pass "
            "--no-distributed to use this one alone."
        ) from error


def _is_switched_off() -> bool:
    return os.environ.get("OMNISTVG_DISTRIBUTED", "").lower() in ("0", "false", "no", "off")


def detect() -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize`, or none for a single process."""
    environment = os.environ
    if (count := _whole("OMPI_COMM_WORLD_SIZE")) > 1:  # `mpirun` may itself run under Slurm.
        here = _whole("OMPI_COMM_WORLD_LOCAL_SIZE")
        options = _named(_mpi_address(here == count), count, _whole("OMPI_COMM_WORLD_RANK"))
        return options | _own_gpus(_whole("OMPI_COMM_WORLD_LOCAL_RANK"), here)
    # A batch script has the job's count of tasks too, but no step.
    count = _whole("SLURM_STEP_NUM_TASKS") or _whole("SLURM_NTASKS")
    if "SLURM_STEP_NODELIST" in environment and count > 1:
        counts = re.findall(
            r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "1")
        )
        by_node = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
        here = by_node[min(_whole("SLURM_NODEID"), len(by_node) - 1)]
        options = {"cluster_detection_method": "slurm"}
        if here == count:
            step = environment.get("SLURM_JOB_ID", ""), environment.get("SLURM_STEP_ID", "")
            options = _named(f"127.0.0.1:{_port('.'.join(step))}", count, _whole("SLURM_PROCID"))
        bound = "SLURM_GPUS_PER_TASK" in environment
        return options | _own_gpus(_whole("SLURM_LOCALID"), 1 if bound else here)
    if not platforms.has_tpu() or "TPU_VISIBLE_CHIPS" in environment:
        return {}
    if listed := environment.get("TPU_PROCESS_ADDRESSES") or environment.get(
        "TPU_WORKER_HOSTNAMES"
    ):
        several = "," in listed or _whole("MEGASCALE_NUM_SLICES") > 1
        return {"cluster_detection_method": "gketpu"} if several else {}
    return {} if "TPU_SKIP_MDS_QUERY" in environment else {"cluster_detection_method": "gcetpu"}


def _named(address: str, count: int, index: int) -> dict[str, Any]:
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": address
        if address.startswith(("localhost:", "127.0.0.1:"))
        else None,
    }


def _mpi_address(one_machine: bool) -> str:
    """As in JAX, the first rank is taken to run where `mpirun` does."""
    if named := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return named
    job = os.environ.get("OMPI_MCA_orte_hnp_uri") or os.environ.get("PMIX_NAMESPACE", "")  # noqa: SIM112
    # Open MPI 4 gives "JOB;tcp://ADDRESS,...:PORT", and 5 gives "prterun-HOST-PROCESS@1".
    found = re.search(r"tcp6?://(\[[^],]+|[^,:]+)|^(?:prterun|mpirun|mpiexec)-(.+)-\d+@", job)
    if not (found or one_machine):
        raise UserError("Open MPI names no first host. Export JAX_COORDINATOR_ADDRESS=HOST:PORT.")
    host = "127.0.0.1" if one_machine or not found else found[1] or found[2]
    return f"{host}{']' * host.startswith('[')}:{_port(job)}"


def _port(job: str) -> int:
    """Lies above the ports that Linux hands out, and differs between jobs."""
    return _whole("JAX_COORDINATOR_PORT") or 61440 + zlib.crc32(job.encode()) % 4096


def _own_gpus(task: int, tasks: int) -> dict[str, Any]:
    """Shares a machine's GPUs among its tasks. JAX would give each task one, and idle the rest."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return {}
    each = platforms.count_gpus() // tasks if tasks > 1 else 0  # With none listed, it gets all.
    return {"local_device_ids": list(range(task * each, (task + 1) * each))}


def _whole(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0
