"""Making arrays from NumPy's notions of shape, dtype and data, and back."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _native
from ._native import Array, Buffer, Device, Direct, Pool
from ._records import Size, TorchDevice, TorchDType

Shape: TypeAlias = int | np.integer[Any] | Sequence[int]
Allocator: TypeAlias = Device | Direct | Pool | str | TorchDevice
DType: TypeAlias = DTypeLike | TorchDType

# The types of a byte or less that NumPy lacks, and the types that hold their values.
_WIDENED = {"int4": "int8", "uint4": "uint8"} | dict.fromkeys(
    ["float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"], "float32"
)
_tables: dict[str, NDArray[Any]] = {}


def empty(shape: Shape, dtype: DType = "float32", device: Allocator = "cpu") -> Array:
    """An array whose values are unspecified."""
    return _native.empty(_dimensions(shape), _name(dtype), device)


def zeros(shape: Shape, dtype: DType = "float32", device: Allocator = "cpu") -> Array:
    """An array of zeroes."""
    return _native.zeros(_dimensions(shape), _name(dtype), device)


def array(data: ArrayLike, device: Allocator = "cpu", *, dtype: DType | None = None) -> Array:
    """A copy of `data`, converted on the host if `dtype` is given."""
    if dtype is None:
        data = np.asarray(data)
        dtype = data.dtype
    name = _name(dtype)
    if name == "bfloat16":
        wide = np.require(data, np.float32, ["C", "A", "E"])
        return _native.bfloat16_from(wide.reshape(-1), wide.shape, device)
    if name in _WIDENED and not (name.startswith("float8") and np.asarray(data).dtype.name == name):
        raise ValueError(f"values are not converted to {name}: quantise them, and give their bytes to frombuffer")
    # Going by the name gives the machine's byte order.
    host = np.asarray(data, name, order="C")
    return _native.from_bytes(host.reshape(-1).view(np.uint8), host.shape, name, device)


def frombuffer(data: bytes | bytearray | memoryview, shape: Shape, dtype: DType, device: Allocator = "cpu") -> Array:
    """A copy of bytes that hold values of `dtype` already, as a tensor in a .safetensors file does."""
    return _native.from_bytes(np.frombuffer(data, np.uint8), _dimensions(shape), _name(dtype), device)


def numpy(self: Array) -> NDArray[Any]:
    """A copy in a new NumPy array. Floats that NumPy lacks come as float32, and 4-bit integers with 8 bits."""
    raw = self._read()
    values: NDArray[Any]
    if self.dtype in _WIDENED:
        values = _values_by_byte(self.dtype)[raw].reshape(-1)[: prod(self.shape)]
    elif self.dtype == "bool":
        # A kernel may have left any byte there.
        values = raw != 0
    elif self.dtype == "bfloat16":
        values = (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = raw.view(self.dtype)
    return values.reshape(self.shape)


def __array__(self: Array, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
    """A copy, unless `copy=False` asks to share the memory."""
    if copy is not False:
        return np.asarray(numpy(self), dtype)
    with suppress(BufferError):
        shared = np.asarray(self.memoryview())
        if dtype is None or shared.dtype == dtype:
            return shared
    raise ValueError("NumPy shares only the CPU's arrays, in their own dtype: allow a copy, or try from_dlpack")


def view(self: Buffer, shape: Shape, dtype: DType, offset: Size = 0) -> Array:
    """An array that shares the bytes from `offset`. Using it fails while some of them are not committed."""
    return self._view(_dimensions(shape), _name(dtype), offset)


def write(self: Buffer, offset: Size, data: bytes | bytearray | memoryview | NDArray[Any]) -> None:
    """Copies the bytes of `data` to `offset`, and waits for the copy."""
    if isinstance(data, np.ndarray):
        self._write(offset, np.ascontiguousarray(data).reshape(-1).view(np.uint8))
    else:
        self._write(offset, np.frombuffer(data, np.uint8))


for _class, _method in ((Array, numpy), (Array, __array__), (Buffer, view), (Buffer, write)):
    setattr(_class, _method.__name__, _method)


def _values_by_byte(dtype: str) -> NDArray[Any]:
    if dtype not in _tables:
        _tables[dtype] = np.array(_native.narrow_values(dtype), _WIDENED[dtype]).reshape(256, -1)
    return _tables[dtype]


def _dimensions(shape: Shape) -> Sequence[int]:
    dimensions = (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)
    if any(length < 0 for length in dimensions):
        raise ValueError(f"shape {shape} has a negative dimension")
    return dimensions


def _name(dtype: DType) -> str:
    if (type(dtype).__module__, type(dtype).__name__) == ("torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    return (isinstance(dtype, str) and _native.dtype_name(dtype)) or np.dtype(cast(DTypeLike, dtype)).name
