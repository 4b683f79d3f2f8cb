"""Asking another library for its tensor. It is done here because `__dlpack__` is often Python code."""

from . import _native
from ._native import Array

# By DLPack's device type, its number for the default stream: CUDA's, then ROCm's. The CPU has none.
_DEFAULT_STREAMS = {2: 1, 10: 0}


def from_dlpack(x: object, /) -> Array:
    """An array that shares the memory of a contiguous tensor, or of a DLPack capsule, on the CPU, CUDA or ROCm."""
    if isinstance(x, Array):
        return x
    if hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__"):
        stream = _DEFAULT_STREAMS.get(x.__dlpack_device__()[0])
        try:
            capsule = x.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            # A producer from before DLPack 1.0.
            capsule = x.__dlpack__(stream=stream)
        return _native.from_capsule(capsule)
    if type(x).__name__ != "PyCapsule":
        raise TypeError(f"a {type(x).__name__} cannot share memory by DLPack: copy it with highwater.array")
    return _native.from_capsule(x)
