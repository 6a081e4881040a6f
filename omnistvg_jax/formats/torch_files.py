"""Reads the tensors that `torch.save` wrote, without PyTorch and without running the file's code.

Since PyTorch 1.6 the file is a ZIP archive. The legacy format is five pickles, then the storages.
"""

import collections
import pathlib
import pickle
import re
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from omnistvg_jax.core.errors import UserError

_ZIP, _LEGACY = b"PK\x03\x04", 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_TYPES: dict[str, Any] = {"BFloat16": ml_dtypes.bfloat16, "Half": "<f2", "Float": "<f4"}
_TYPES |= {"Double": "<f8", "Bool": "?", "Byte": "u1", "Char": "i1"}
_TYPES |= {"Short": "<i2", "Int": "<i4", "Long": "<i8"}
# Classes that trainers pickle beside the tensors: MDETR's flags, which hold paths, MMCV's best
# score, and the states of optimisers and schedules.
_IGNORED_CLASSES = re.compile(
    r"argparse\.Namespace|collections\.Counter|_codecs\.encode"
    r"|numpy\.(dtype|_?core\.multiarray\.scalar)"
    r"|(builtins|__builtin__)\.(set|bytearray|complex)"
    r"|torch\.(Size|device|b?float16|float32|float64)"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)Path"
)


class _Ignored:
    """Replaces each of the `_IGNORED_CLASSES`, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    __setstate__ = __init__


class _Tensor(NamedTuple):
    """A view of a storage. The offset and the strides count elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: pathlib.Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self.types = path, dict[str, np.dtype]()

    def find_class(self, module: str, name: str) -> Any:
        if _IGNORED_CLASSES.fullmatch(full := f"{module}.{name}"):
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
    """Returns the weights in float32. If the file has their moving average, it returns that."""
    with path.open("rb") as file:
        is_zip = file.peek().startswith(_ZIP)
        try:
            return (_read_zip if is_zip else _read_legacy)(file, path)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # A corrupt pickle may raise anything.
            problem = f"{path} is not a whole PyTorch checkpoint of plain tensors"
            raise UserError(f"{problem}; download it again.") from error


def _read_zip(file: IO[bytes], path: pathlib.Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
        if (order := root / "byteorder").exists() and order.read_bytes() != b"little":
            raise UserError(f"{path} was saved on a big-endian machine; save it again in PyTorch.")
        with (root / "data.pkl").open("rb") as pickled:
            content = (unpickler := _Unpickler(pickled, path)).load()
        data, types = root / "data", unpickler.types
        return _weights(content, lambda k: np.frombuffer((data / k).read_bytes(), types[k]), path)


def _read_legacy(file: IO[bytes], path: pathlib.Path) -> dict[str, np.ndarray]:
    if not is_torch_checkpoint(path):
        raise ValueError
    parts = [_Unpickler(file, path) for _ in ("magic", "protocol", "system", "content", "keys")]
    *_, content, keys = (part.load() for part in parts)
    data, offset, storages = np.memmap(path, mode="r"), file.tell(), {}
    for key in keys:  # Each storage is its number of elements, and then the elements.
        [count] = np.frombuffer(data, "<u8", 1, offset)
        storages[key] = np.frombuffer(data, parts[3].types[key], int(count), offset + 8)
        offset += 8 + storages[key].nbytes
    return _weights(content, storages.__getitem__, path)


def _weights(
    content: Any, read_storage: Callable[[str], np.ndarray], path: pathlib.Path
) -> dict[str, np.ndarray]:
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold tensors by their names.")
    inner = (content.get(name) for name in ("model_ema", "model", "state_dict"))
    content = next((own for own in inner if own and isinstance(own, dict)), content)
    tensors = {name: x for name, x in content.items() if isinstance(x, _Tensor)}
    keys = {x.storage for x in tensors.values()}
    storages = {key: read_storage(key).astype(np.float32) for key in keys}
    return {  # NumPy refuses a view that reaches outside its buffer.
        name: np.ndarray(shape, np.float32, storages[key], 4 * offset, [4 * n for n in strides])
        for name, (key, offset, shape, strides) in tensors.items()
    }
