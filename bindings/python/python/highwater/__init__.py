"""One device API over CUDA, Vulkan, OpenCL, ROCm and the CPU.

It answers three questions: will it fit, what holds the memory, and why did it run out.
"""

from . import numpy as numpy
from . import torch as torch
from ._dlpack import from_dlpack
from ._native import (
    Array,
    Buffer,
    Device,
    Direct,
    Event,
    History,
    PeakScope,
    Pool,
    Sim,
    Stream,
    device,
    devices,
    unavailable,
)
from ._native import __version__ as __version__
from ._numpy import array, empty, frombuffer, zeros
from ._records import (
    BlockStats,
    ByKind,
    DeviceLostError,
    Error,
    Fit,
    OutOfMemoryError,
    PartStats,
    PausedError,
    PoolStats,
    Process,
    Processes,
    Reading,
    SiteStats,
    Stats,
    TagStats,
)

# Without `numpy` and `torch`, which a star import would put in place of NumPy and PyTorch.
__all__ = [
    "Array",
    "BlockStats",
    "Buffer",
    "ByKind",
    "Device",
    "DeviceLostError",
    "Direct",
    "Error",
    "Event",
    "Fit",
    "History",
    "OutOfMemoryError",
    "PartStats",
    "PausedError",
    "PeakScope",
    "Pool",
    "PoolStats",
    "Process",
    "Processes",
    "Reading",
    "Sim",
    "SiteStats",
    "Stats",
    "Stream",
    "TagStats",
    "array",
    "device",
    "devices",
    "empty",
    "from_dlpack",
    "frombuffer",
    "unavailable",
    "zeros",
]


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext highwater` calls. It starts recording, and adds the cell magic `%%highwater`."""
    from . import _notebook

    _notebook.load(shell)
