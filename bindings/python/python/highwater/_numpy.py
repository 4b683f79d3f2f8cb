"""Making arrays from NumPy's notions of shape, dtype and data, and back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _native
from ._native import Array, Device, Direct, Pool

Shape: TypeAlias = int | np.integer[Any] | Sequence[int]
Allocator: TypeAlias = Device | Direct | Pool | str


def empty(shape: Shape, dtype: DTypeLike = "float32", device: Allocator = "cpu") -> Array:
    """An array whose values are unspecified."""
    return _native.empty(_dimensions(shape), _name(dtype), device)


def zeros(shape: Shape, dtype: DTypeLike = "float32", device: Allocator = "cpu") -> Array:
    """An array of zeroes."""
    return _native.zeros(_dimensions(shape), _name(dtype), device)


def array(data: ArrayLike, device: Allocator = "cpu", *, dtype: DTypeLike | None = None) -> Array:
    """A copy of `data`, converted on the host if `dtype` is given."""
    if dtype is None:
        data = np.asarray(data)
        dtype = data.dtype
    name = _name(dtype)
    if name == "bfloat16":
        wide = np.require(data, np.float32, ["C", "A", "E"])
        return _native.bfloat16_from(wide.reshape(-1), wide.shape, device)
    # Going by the name gives the machine's byte order.
    host = np.asarray(data, name, order="C")
    return _native.from_bytes(host.reshape(-1).view(np.uint8), host.shape, name, device)


def numpy(self: Array) -> NDArray[Any]:
    """A copy in a new NumPy array. NumPy has no bfloat16, so that comes as float32."""
    raw = np.zeros(self.nbytes, np.uint8)
    self._read_into(raw)
    values: NDArray[Any]
    if self.dtype == "bool":
        # A kernel may have left any byte there.
        values = raw != 0
    elif self.dtype == "bfloat16":
        values = (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = raw.view(self.dtype)
    return values.reshape(self.shape)


def __array__(self: Array, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
    """Without this, NumPy would take an array for a scalar of type object."""
    if copy is False:
        raise ValueError("this conversion always copies: share memory with numpy.from_dlpack")
    return np.asarray(numpy(self), dtype)


for _method in (numpy, __array__):
    setattr(Array, _method.__name__, _method)


def _dimensions(shape: Shape) -> Sequence[int]:
    dimensions = (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)
    if any(length < 0 for length in dimensions):
        raise ValueError(f"shape {shape} has a negative dimension")
    return dimensions


def _name(dtype: DTypeLike) -> str:
    return "bfloat16" if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name
