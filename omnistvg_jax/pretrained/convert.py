"""Converts PyTorch tensors to Flax parameters, and reports every one that does not match."""

import collections
import dataclasses
import posixpath
import re
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.weight_files import Tensors
from omnistvg_jax.pretrained.layouts import Layout

# Flax's names for PyTorch's tensors. Any other tensor keeps its name.
_LEAVES = {
    "weight": ("kernel", "scale", "embedding"),
    "running_mean": ("mean",),
    "running_var": ("variance",),
    "relative_position_bias_table": ("relative_bias",),
}
# Counters and index tables, which hold nothing learned.
_BUFFERS = ("num_batches_tracked", "position_ids", "relative_position_index")
_FUSED = re.compile(r"(.*\.)(?:qkv\.|in_proj_)(weight|bias)")
_MAX_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Converted:
    params: Params
    spare: list[str]  # The file's tensors that no parameter uses.

    def __str__(self) -> str:
        spare = f"; {len(self.spare)} spare: {_group_by_prefix(self.spare)}" if self.spare else ""
        return f"{len(self.params)} tensors loaded{spare}"


def is_needed(name: str, layout: Layout, expected: Params) -> bool:
    """Tells whether `convert` would use the tensor of that name."""
    return _parameter_path(_FUSED.sub(r"\1query.\2", name), layout, expected) is not None


def convert(
    tensors: Tensors, layout: Layout, expected: Params, source: str, bfloat16: Sequence[str] = ()
) -> Converted:
    """Returns the parameters that `layout` fills. Missing or misshapen ones are an error.

    They are in float32, except for those that match a pattern in `bfloat16`.
    """
    params, spare, misshapen = {}, [], {}
    for name, tensor in _split_qkv(tensors):
        path = _parameter_path(name, layout, expected)
        if path is None:
            spare.append(name)
            continue
        shape = expected[path].shape
        value = _flax_kernel(tensor, len(shape)) if path.endswith("/kernel") else tensor
        if value.shape == shape:
            dtype = ml_dtypes.bfloat16 if matches(path, bfloat16) else np.float32
            params[path] = np.ascontiguousarray(value.astype(dtype, copy=False))
        else:
            misshapen[path] = f"{name} gives {value.shape} where {path} needs {shape}"
    seen = params.keys() | misshapen.keys()
    missing = [path for path in expected if matches(path, layout.fills) and path not in seen]
    if missing or misshapen:
        found = {"missing": missing, "misshapen": list(misshapen.values()), "spare": spare}
        lists = "".join(_format_list(kind, names) for kind, names in found.items() if names)
        raise UserError(f"{source} does not fit the model that the config describes.{lists}")
    return Converted(params, spare)


def _split_qkv(tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the learned tensors, with fused query, key and value projections split."""
    for name, tensor in tensors.items():
        if fused := _FUSED.fullmatch(name):
            for part, piece in zip(("query", "key", "value"), np.split(tensor, 3), strict=True):
                yield f"{fused[1]}{part}.{fused[2]}", piece
        elif not name.endswith(_BUFFERS):
            yield name, tensor


def _parameter_path(name: str, layout: Layout, expected: Params) -> str | None:
    module, _, leaf = name.rpartition(".")
    for pattern, target in layout.rules:
        if match := re.fullmatch(pattern, module):
            paths = (posixpath.join(match.expand(target), end) for end in _LEAVES.get(leaf, [leaf]))
            return next((path for path in paths if path in expected), None)
    return None


def _flax_kernel(weight: np.ndarray, rank: int) -> np.ndarray:
    """Maps [out, in, ...] to [..., in, out]."""
    if weight.ndim == 5:  # Video Swin's patches span two frames; here they span one.
        weight = weight.sum(2)
    if rank == 2 and weight.shape[2:] == (1, 1):
        weight = weight[:, :, 0, 0]
    return np.moveaxis(weight, (0, 1), (-1, -2)) if weight.ndim > 1 else weight


def _format_list(kind: str, names: list[str]) -> str:
    rest = [f"and {len(names) - _MAX_LISTED} more"] if len(names) > _MAX_LISTED else []
    return "\n    ".join([f"\n  {len(names)} {kind}:", *names[:_MAX_LISTED], *rest])


def _group_by_prefix(names: list[str]) -> str:
    """Shortens names to the longest prefixes of which there are only a few."""
    for depth in range(6, 0, -1):
        groups = collections.Counter(".".join(name.split(".")[:depth]) for name in names)
        if len(groups) <= _MAX_LISTED:
            break
    return ", ".join(name if n == 1 else f"{name}.* ({n})" for name, n in groups.items())
