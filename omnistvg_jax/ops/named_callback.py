"""Calls a NumPy function from a program on a CPU, under a name that is the same in every process.

JAX 0.10, the newest for Python 3.11, does not store a program with a callback in its compilation
cache. It does store one that calls a handler of XLA's foreign function interface, so this module
makes such a handler with ctypes. The structures are the first fields of those in jaxlib's
`xla/ffi/api/c_api.h`. Later versions of JAX do not need it.
"""

import ctypes
import math
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np

IS_NEEDED = jax.__version__.startswith("0.10.")
_API_VERSION = 0, 3
_METADATA_EXTENSION, _INTERNAL_ERROR = 1, 13
_DTYPES = {1: np.bool_, 4: np.int32, 11: np.float32}
_handlers: list[object] = []  # XLA holds only their addresses.


def _struct(**fields: Any) -> Any:
    """Every structure starts with its size."""
    layout = {"_fields_": [("struct_size", c_size_t), *fields.items()]}
    return type("Struct", (ctypes.Structure,), layout)


_Version = _struct(extension=c_void_p, major=c_int, minor=c_int)
_Extension = _struct(type=c_int, next=c_void_p, metadata=POINTER(_struct(version=_Version)))
_Error = _struct(extension=c_void_p, message=c_char_p, code=c_int)
_CreateError = ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
_Api = _struct(extension=c_void_p, version=_Version, internal=c_void_p, create_error=_CreateError)
_Buffer = _struct(
    extension=c_void_p, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64)
)
_List = _struct(extension=c_void_p, size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Call = _struct(
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    arguments=_List,
    results=_List,
)


def register(name: str, function: Callable[..., np.ndarray]) -> None:
    """Lets `jax.ffi.ffi_call(name, ...)` run a function of bool, int32 and float32 arrays."""

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_Call))
    def handler(pointer: Any) -> int | None:
        call = pointer.contents
        if call.extension and call.extension.contents.type == _METADATA_EXTENSION:
            version = call.extension.contents.metadata.contents.version
            version.struct_size = ctypes.sizeof(_Version)
            version.major, version.minor = _API_VERSION
            return None
        try:
            [result] = _arrays(call.results)
            result[...] = function(*_arrays(call.arguments))
        except BaseException as error:  # ctypes would print it, and let the program go on.
            failure = _Error(ctypes.sizeof(_Error), None, ascii(error).encode(), _INTERNAL_ERROR)
            return call.api.contents.create_error(failure)
        return None

    _handlers.append(handler)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")


def _arrays(buffers: Any) -> list[np.ndarray]:
    arrays = []
    for buffer in (pointer.contents for pointer in buffers.items[: buffers.size]):
        shape, dtype = buffer.dims[: buffer.rank], np.dtype(_DTYPES[buffer.dtype])
        size = math.prod(shape) * dtype.itemsize  # An empty array may have no address.
        memory: Any = (ctypes.c_char * size).from_address(buffer.data) if size else None
        arrays.append(np.ndarray(shape, dtype, memory))
    return arrays
