"""Descriptions of NVIDIA GPUs, with which XLA can compile for a GPU that this machine lacks."""

import dataclasses
import importlib.metadata
from typing import Any

import jax
from jax.experimental import topologies

from omnistvg_jax.core import errors
from omnistvg_jax.core.devices import GPU_MEMORY_FRACTION, Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.training import memory

# XLA's GpuTargetConfigProto.
_TARGET = """
platform_name: "CUDA"
device_description_str: "{card.name}"
dnn_version_info {{ major: 9 minor: 10 }}
runtime_version {{ major: {cuda} }}
gpu_device_info {{
  cuda_compute_capability {{ major: {card.capability[0]} minor: {card.capability[1]} }}
  core_count: {card.cores} fpus_per_core: {card.units} clock_rate_ghz: {card.ghz}
  device_memory_size: {memory} memory_bandwidth: {card.bandwidth:.0f} l2_cache_size: {cache}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {card.threads}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {optin}
  shared_memory_per_core: {shared}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""


@dataclasses.dataclass(frozen=True)
class Card:
    """NVIDIA's figures. `flops` is the dense peak in bfloat16 if supported, else in float32."""

    name: str
    capability: tuple[int, int]
    gib: float
    bandwidth: float
    flops: float
    cores: int
    units: int
    threads: int
    ghz: float
    shared_kib: int
    cache_mib: int

    @property
    def capacity(self) -> int:
        return round(GPU_MEMORY_FRACTION * memory.GPU_USABLE * self.gib * 2**30)

    def devices(self) -> list[Any]:
        plugins = [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]
        if not (cuda := [name[-2:] for name in plugins if name.startswith("xla_cuda")]):
            raise UserError('Planning needs the GPU compiler: run `pip install "jax[cuda13]"`.')
        sizes = {"memory": round(self.gib * 2**30), "cache": self.cache_mib * 2**20}
        sizes |= {"shared": self.shared_kib * 1024, "optin": (self.shared_kib - 1) * 1024}
        target = _TARGET.format(card=self, cuda=cuda[0], **sizes)
        found = topologies.get_topology_desc(
            platform="cuda", target_config=target, topology="1x1x1"
        )
        return found.devices


_CARDS = {
    "h100": Card("H100 80GB", (9, 0), 79.1, 3.35e12, 989e12, 132, 128, 2048, 1.98, 228, 50),
    "a100": Card("A100 40GB", (8, 0), 39.4, 1.555e12, 312e12, 108, 64, 2048, 1.41, 164, 40),
    "l4": Card("L4", (8, 9), 22.0, 300e9, 121e12, 58, 128, 1536, 2.04, 100, 48),
    "t4": Card("T4", (7, 5), 14.6, 320e9, 8.1e12, 40, 64, 1024, 1.59, 64, 4),
}
# Autotuning needs a real GPU, and Triton's matmuls do not compile without it.
OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def compiles_cudnn_attention(devices: list[Any]) -> bool:
    """Tells whether it compiles without a real GPU. With JAX 0.12.2 it does not."""
    heads = jax.ShapeDtypeStruct((1, 128, 1, 32), "bfloat16", sharding=Devices(devices).replicated)
    attend = jax.jit(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"))
    try:
        attend.lower(heads).compile(OPTIONS)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def card(name: str) -> Card:
    if name.lower() not in _CARDS:
        raise errors.unknown_name_error("GPU", name, list(_CARDS))
    return _CARDS[name.lower()]
