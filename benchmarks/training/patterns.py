"""Ways of using arrays that are hard on an allocator, and know nothing of highwater: `python patterns.py NAME [torch]`.

Each prints one line of JSON: the CPU seconds that it took, and what it added to the resident MiB, at its end and at
its peak.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

KIB, MIB = 1 << 10, 1 << 20
PAGE = 4 * KIB

# NumPy, or PyTorch.
library: Any = np
PATTERNS: dict[str, Callable[[], object]] = {}
# PyTorch has no `realloc`, and writes its zeroes.
FOR_NUMPY_ONLY = {"zeros", "small_zeros", "zeros_after_ones", "resize", "resize_two", "resize_once", "fromiter"}


def pattern(work: Callable[[], object]) -> Callable[[], object]:
    """What it returns is kept until the memory has been read."""
    PATTERNS[work.__name__] = work
    return work


def ones(size: int) -> np.ndarray:
    """Or a tensor."""
    return library.ones(size, dtype=library.uint8)


def barely_written(make: Callable[..., Any], size: int, count: int) -> list[Any]:
    arrays = [make(size, dtype=library.uint8) for _ in range(count)]
    for array in arrays:
        array[0] = 1
    return arrays


@pattern
def peak() -> None:
    """1.5 GiB is freed, and the job goes on."""
    arrays = [ones(64 * MIB) for _ in range(24)]
    del arrays
    for _ in range(200_000):
        library.ones(100)


@pattern
def asleep() -> None:
    """Four threads make and free 800 MiB three times, and the job sleeps."""
    with ThreadPoolExecutor(4) as threads:
        for _ in range(3):
            list(threads.map(ones, [2 * MIB] * 400))
    time.sleep(5)


@pattern
def gaps() -> object:
    """Every other one of 4,000 arrays of 200 KiB is freed, and the job sleeps."""
    arrays = [ones(200 * KIB) for _ in range(4000)][::2]
    time.sleep(5)
    return arrays


@pattern
def zeros() -> object:
    """750 `zeros` of 2 MiB, with one byte written in each."""
    return barely_written(library.zeros, 2 * MIB, 750)


@pattern
def small_zeros() -> object:
    """10,000 `zeros` of 100 KiB, likewise."""
    return barely_written(library.zeros, 100 * KIB, 10_000)


@pattern
def zeros_after_ones() -> object:
    """The 750 `zeros` again, just after as many `ones` were freed."""
    barely_written(library.ones, 2 * MIB, 750)
    return zeros()


@pattern
def empty() -> object:
    """750 `empty` of 2 MiB and 100 of 16 MiB, with one byte written in each."""
    return barely_written(library.empty, 2 * MIB, 750), barely_written(library.empty, 16 * MIB, 100)


@pattern
def sparse() -> object:
    """64 `empty` of 1 GiB, likewise."""
    return barely_written(library.empty, 1024 * MIB, 64)


@pattern
def tiny() -> object:
    """A million arrays of three elements."""
    return [library.ones(3) for _ in range(1_000_000)]


@pattern
def temporaries() -> None:
    """A million sums of two arrays of three elements."""
    array = library.ones(3)
    for _ in range(1_000_000):
        array + array


@pattern
def never() -> object:
    """20,000 times, one of 200 arrays gives way to one of 512 bytes to 16 MiB."""
    chance, arrays = random.Random(1), [None] * 200
    for _ in range(20_000):
        index = chance.randrange(len(arrays))
        arrays[index] = None
        arrays[index] = array = library.empty(int(2 ** chance.uniform(9, 24)), dtype=library.uint8)
        array[::PAGE] = 1
    return arrays


@pattern
def rezero() -> None:
    """3,000 times `zeros` of 5 MiB, with each page written."""
    for _ in range(3000):
        array = library.zeros(5 * MIB, dtype=library.uint8)
        array[::PAGE] = 1


@pattern
def resize() -> object:
    """`resize` in steps of 1 MiB to 999 MiB."""
    array = ones(MIB)
    for mebibytes in range(2, 1000):
        array.resize(mebibytes * MIB, refcheck=False)
    return array


@pattern
def resize_two() -> object:
    """Two arrays grow in turns to 400 MiB, and one shrinks to 250."""
    arrays = [ones(MIB), ones(MIB)]
    for mebibytes in range(2, 401):
        for array in arrays:
            array.resize(mebibytes * MIB, refcheck=False)
    arrays[0].resize(250 * MIB, refcheck=False)
    return arrays


@pattern
def resize_once() -> object:
    """`resize` from 300 to 301 MiB."""
    array = ones(300 * MIB)
    array.resize(301 * MIB, refcheck=False)
    return array


@pattern
def fromiter() -> object:
    """`fromiter` of ten million integers."""
    return np.fromiter((number for number in range(10_000_000)), np.int64)


@pattern
def fork() -> object:
    """A forked child frees an inherited 1 GiB, and makes another. The memory is the child's."""
    array = ones(1024 * MIB)
    if child := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    global started
    started = time.process_time()
    del array
    return ones(1024 * MIB)


def mebibytes_of(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / KIB


if __name__ == "__main__":
    if sys.argv[2:] == ["torch"]:
        import torch

        library = torch
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
    # This lowers the peak to what is resident now.
    Path("/proc/self/clear_refs").write_text("5")
    before, started = mebibytes_of("VmRSS"), time.process_time()
    kept = PATTERNS[sys.argv[1]]()
    seconds = time.process_time() - started
    end, most = (mebibytes_of(field) - before for field in ("VmRSS", "VmHWM"))
    print(json.dumps({"seconds": seconds, "end_mib": end, "peak_mib": most}), flush=True)
    os._exit(0)
