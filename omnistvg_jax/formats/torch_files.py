"""Reads the tensors that `torch.save` wrote, without PyTorch and without running the file's code.

The layout is a ZIP archive since PyTorch 1.6. Before, it was five pickles and then the storages.
"""

import collections
import dataclasses
import os
import pathlib
import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any

import ml_dtypes
import numpy as np

from omnistvg_jax.core.errors import UserError

_ZIP, _LEGACY = b"PK\x03\x04", 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_TYPES: dict[str, Any] = {"BFloat16": ml_dtypes.bfloat16, "Half": "<f2", "Float": "<f4"}
_TYPES |= {"Double": "<f8", "Bool": "?", "Byte": "u1", "Char": "i1"}
_TYPES |= {"Short": "<i2", "Int": "<i4", "Long": "<i8"}
# What trainers pickle beside the tensors: MDETR's flags, which hold paths, MMCV's best score, and
# the states of optimisers and schedules.
_NOTES = {
    *("argparse.Namespace", "collections.Counter", "_codecs.encode", "numpy.dtype"),
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    *(
        f"{m}.{kind}"
        for m in ("builtins", "__builtin__")
        for kind in ("set", "bytearray", "complex")
    ),
    *(f"torch.{name}" for name in ("Size", "device", "float16", "bfloat16", "float32", "float64")),
    *(
        f"{module}.{kind}Path"
        for module in ("pathlib", "pathlib._local")  # Python 3.13 has the second.
        for kind in ("Posix", "Windows", "PurePosix", "PureWindows")
    ),
}


class _Ignored:
    """Stands in for each of the `_NOTES`, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """Where a tensor lies in its storage, counted in elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: pathlib.Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self.types = path, dict[str, np.dtype]()

    def find_class(self, module: str, name: str) -> Any:
        if (full := f"{module}.{name}") in _NOTES:
            return _Ignored
        if full == "collections.OrderedDict":
            return collections.OrderedDict
        if full in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda *given: _Tensor(*given[:4])
        if full.startswith("torch._utils._rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and (kind := name.removesuffix("Storage")) in _TYPES:
            return kind
        raise UserError(
            f"{self._path} holds a pickled {full}, which could run code, so it is not read. If "
            "you trust the file, load it in PyTorch and save its tensors alone."
        )

    def persistent_load(self, storage: Any) -> str:
        _, kind, key, _, _, *view = storage
        if any(view):
            raise ValueError("Only PyTorch before 0.4 saved views of storages.")
        self.types[key] = np.dtype(_TYPES[kind])
        return key


def is_torch_checkpoint(path: pathlib.Path) -> bool:
    with path.open("rb") as file:
        return (start := file.read(32)).startswith(_ZIP) or _LEGACY in start


def read(path: pathlib.Path) -> dict[str, np.ndarray]:
    """Returns the weights in float32: a trainer's moving average of them, if it kept one."""
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP)) == _ZIP
        file.seek(0)
        try:
            return (_from_zip if is_zip else _from_legacy)(file, path)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # A damaged pickle may raise anything.
            raise UserError(
                f"{path} is not a whole PyTorch checkpoint of plain tensors; download it again."
            ) from error


def _from_zip(file: IO[bytes], path: pathlib.Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
        if (order := root / "byteorder").exists() and order.read_bytes() != b"little":
            raise UserError(f"{path} was saved on a big-endian machine; save it again in PyTorch.")
        with (root / "data.pkl").open("rb") as pickled:
            content = (unpickler := _Unpickler(pickled, path)).load()
        return _weights(content, unpickler.types, lambda k: (root / "data" / k).read_bytes(), path)


def _from_legacy(file: IO[bytes], path: pathlib.Path) -> dict[str, np.ndarray]:
    if not is_torch_checkpoint(path):
        raise ValueError
    parts = [_Unpickler(file, path) for _ in ("magic", "protocol", "system", "content", "keys")]
    *_, content, keys = (part.load() for part in parts)
    types, places = parts[3].types, {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * types[key].itemsize
        places[key] = size, file.tell()
        if file.seek(size, os.SEEK_CUR) > path.stat().st_size:
            raise EOFError

    def stored(key: str) -> bytes:
        file.seek(places[key][1])
        return file.read(places[key][0])

    return _weights(content, types, stored, path)


def _weights(
    content: Any, types: dict[str, np.dtype], stored: Callable[[str], bytes], path: pathlib.Path
) -> dict[str, np.ndarray]:
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold tensors by their names.")
    inner = (content.get(name) for name in ("model_ema", "model", "state_dict"))
    content = next((own for own in inner if own and isinstance(own, dict)), content)
    tensors = {name: x for name, x in content.items() if isinstance(x, _Tensor)}
    storages = {
        key: np.frombuffer(stored(key), types[key]).astype(np.float32)
        for key in dict.fromkeys(x.storage for x in tensors.values())
    }
    # NumPy refuses a view that reaches outside its buffer.
    return {
        name: np.ndarray(
            x.shape, "f", storages[x.storage], 4 * x.offset, [4 * n for n in x.strides]
        )
        for name, x in tensors.items()
    }
