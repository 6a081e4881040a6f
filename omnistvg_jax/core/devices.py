"""The device mesh, and the shardings of batches and parameters on it."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from omnistvg_jax.core.errors import UserError

GPU_MEMORY_FRACTION = 0.9  # What JAX may allocate when training. Its own default is 0.75.
# Smaller arrays, such as biases, are replicated, because gathering them would cost more.
_MIN_SHARDED_SIZE = 1024


class Devices:
    """A mesh that shards each batch over all devices, and each parameter over `fsdp` of them."""

    def __init__(self, devices: Sequence[Any] | None = None, *, fsdp: int = 1) -> None:
        self.all = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self.count, self._fsdp = len(self.all), fsdp
        if self.count % fsdp:
            rule = f"config.parallel.fsdp must divide the number of devices, {self.count}"
            raise UserError(f"{rule}, not be {fsdp}.")
        shape = self.count // fsdp, fsdp
        grid = np.reshape(self.all, shape)  # pmap's order.
        if fsdp > 1:  # Shard each parameter over neighbours on a TPU's torus.
            grid = mesh_utils.create_device_mesh(shape, self.all, allow_split_physical_axes=True)
        self.mesh = Mesh(grid, ("data", "fsdp"))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec(("data", "fsdp")))

    def __str__(self) -> str:
        return f"{self.count} x {self.all[0].device_kind}"

    def batch_indices(self, batch_size: int, accumulate: int) -> np.ndarray:
        """Returns [accumulate, rows]: each microbatch's indices into the batch, padded with -1."""
        rows = -(-batch_size // (accumulate * self.count)) * self.count
        parts = np.array_split(np.arange(batch_size, dtype=np.int32), accumulate)
        return np.stack([np.pad(part, (0, rows - len(part)), constant_values=-1) for part in parts])

    def local_indices(self, batch_size: int, accumulate: int) -> np.ndarray:
        """Returns this host's columns of `batch_indices`."""
        indices = self.batch_indices(batch_size, accumulate)
        return np.split(indices, jax.process_count(), axis=1)[jax.process_index()]

    def shardings(self, tree: Any) -> Any:
        """Returns the sharding of each parameter, or of optimiser state of the same shape."""
        return jax.tree.map(self._sharding, tree)

    def abstract(self, tree: Any, sharding: NamedSharding | None = None) -> Any:
        """Returns a tree of `ShapeDtypeStruct`s, by default sharded as parameters are."""

        def shape(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding or self._sharding(x))

        return jax.tree.map(shape, tree)

    def put(self, tree: Any) -> Any:
        """Shards parameters over the mesh. Every host must pass the same values."""

        def put(x: Any) -> jax.Array:
            whole = np.asarray(x)
            return jax.make_array_from_callback(x.shape, self._sharding(x), whole.__getitem__)

        return jax.tree.map(put, tree)

    def as_replicated(self, tree: Any) -> Any:
        """Marks arrays as replicated on this mesh. Each local device must already have a copy."""

        def replicated_view(x: jax.Array) -> jax.Array:
            copies = [shard.data for shard in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(x.shape, self.replicated, copies)

        return jax.tree.map(replicated_view, tree)

    def _sharding(self, array: Any) -> NamedSharding:
        divisible = [axis for axis, size in enumerate(array.shape) if size % self._fsdp == 0]
        if self._fsdp == 1 or array.size < _MIN_SHARDED_SIZE or not divisible:
            return self.replicated
        longest = max(divisible, key=array.shape.__getitem__)
        return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, "fsdp"))


def peak_host_memory() -> int:
    """Returns this process's peak resident memory in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
