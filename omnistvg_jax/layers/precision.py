"""The type in which layers compute. Parameters and losses are always float32."""

import jax
import jax.numpy as jnp


def is_recent_nvidia() -> bool:
    """Tells whether the devices are NVIDIA GPUs of the Ampere generation or later."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def choose(name: str) -> jnp.dtype:
    """Reads `model.dtype`. CPUs and older GPUs, such as Colab's T4, only emulate bfloat16."""
    native = jax.default_backend() == "tpu" or is_recent_nvidia()
    return jnp.dtype(("bfloat16" if native else "float32") if name == "auto" else name)
