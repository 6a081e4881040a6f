"""Connects the hosts of a Cloud TPU pod, a Slurm step or an Open MPI job.

A cluster is detected from environment variables and local devices only. JAX's own detection would
query a cloud metadata server on any machine where libtpu is installed.
"""

import argparse
import os
import re
import zlib
from typing import Any

import jax

from omnistvg_jax.cli import platforms
from omnistvg_jax.core.errors import UserError, first_line

_MANUAL_SETUP = "Name the hosts with --coordinator=HOST:PORT --num_processes=N --process_id=I"


def join(args: argparse.Namespace) -> None:
    """Initializes JAX's distributed runtime on a cluster. Call it before any use of a device."""
    disabled = os.environ.get("OMNISTVG_DISTRIBUTED", "").lower() in ("0", "false", "no", "off")
    if args.coordinator:
        options = _explicit_options(args.coordinator, args.num_processes, args.process_id)
    elif args.distributed is False or (disabled and not args.distributed):
        return
    elif not (options := _mpi_options() or _slurm_options() or _tpu_options()):
        is_single_task = _env_int("SLURM_NTASKS") or _env_int("OMPI_COMM_WORLD_SIZE")
        if not args.distributed or is_single_task or platforms.has_tpu():
            return
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise UserError(f"--distributed found no TPU pod, Slurm or MPI job. {_MANUAL_SETUP}.")
        options = {"cluster_detection_method": "k8s"}
    # JAX's preemption service would swallow SIGTERM outside the training loop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot join the other hosts: {first_line(error)}. {_MANUAL_SETUP}, or pass "
            "--no-distributed to use this one alone."
        ) from error


def _explicit_options(address: str, num_processes: int, process_id: int) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize`. The detectors below may return {}."""
    is_loopback = address.startswith(("localhost:", "127.0.0.1:"))
    return {
        "coordinator_address": address,
        "num_processes": num_processes,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": address if is_loopback else None,
    }


def _mpi_options() -> dict[str, Any]:
    """As in JAX, the first rank is assumed to run on the host of `mpirun`."""
    if (tasks := _env_int("OMPI_COMM_WORLD_SIZE")) <= 1:
        return {}
    local_tasks = _env_int("OMPI_COMM_WORLD_LOCAL_SIZE")
    job = os.environ.get("OMPI_MCA_orte_hnp_uri") or os.environ.get("PMIX_NAMESPACE", "")  # noqa: SIM112
    # Open MPI 4 gives "JOB;tcp://ADDRESS,...:PORT", and 5 gives "prterun-HOST-PROCESS@1".
    match = re.search(r"tcp6?://(\[[^],]+|[^,:]+)|^(?:prterun|mpirun|mpiexec)-(.+)-\d+@", job)
    host = "127.0.0.1" if local_tasks == tasks else match and (match[1] or match[2])
    default = host and f"{host}{']' if host.startswith('[') else ''}:{_port(job)}"
    if not (address := os.environ.get("JAX_COORDINATOR_ADDRESS") or default):
        raise UserError("Open MPI names no first host. Export JAX_COORDINATOR_ADDRESS=HOST:PORT.")
    options = _explicit_options(address, tasks, _env_int("OMPI_COMM_WORLD_RANK"))
    return options | _local_gpus(_env_int("OMPI_COMM_WORLD_LOCAL_RANK"), local_tasks)


def _slurm_options() -> dict[str, Any]:
    env, tasks = os.environ, _env_int("SLURM_STEP_NUM_TASKS") or _env_int("SLURM_NTASKS")
    if "SLURM_STEP_NODELIST" not in env or tasks <= 1:  # A batch script has tasks, but no step.
        return {}
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    tasks_by_node = [int(count) for count, nodes in counts for _ in range(int(nodes or 1))]
    local_tasks = tasks_by_node[min(_env_int("SLURM_NODEID"), len(tasks_by_node) - 1)]
    options = {"cluster_detection_method": "slurm"}
    if local_tasks == tasks:
        port = _port(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
        options = _explicit_options(f"127.0.0.1:{port}", tasks, _env_int("SLURM_PROCID"))
    sharing_tasks = 1 if "SLURM_GPUS_PER_TASK" in env else local_tasks
    return options | _local_gpus(_env_int("SLURM_LOCALID"), sharing_tasks)


def _tpu_options() -> dict[str, Any]:
    env = os.environ
    if not platforms.has_tpu() or "TPU_VISIBLE_CHIPS" in env:
        return {}
    if workers := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
        is_pod = "," in workers or _env_int("MEGASCALE_NUM_SLICES") > 1
        return {"cluster_detection_method": "gketpu"} if is_pod else {}
    return {} if "TPU_SKIP_MDS_QUERY" in env else {"cluster_detection_method": "gcetpu"}


def _port(job: str) -> int:
    """Derives a port from the job's name, above the range that Linux assigns by itself."""
    return _env_int("JAX_COORDINATOR_PORT") or 61440 + zlib.crc32(job.encode()) % 4096


def _local_gpus(task: int, tasks: int) -> dict[str, Any]:
    """Divides a machine's GPUs among its tasks. JAX would give each task only one."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return {}
    each = platforms.count_gpus() // tasks if tasks > 1 else 0  # An empty list means all GPUs.
    return {"local_device_ids": list(range(task * each, (task + 1) * each))}


def _env_int(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0
