"""What an allocation or a free costs through PyTorch, on its own allocator and on ours: `python allocation.py cuda`.

It replays the recorded traces from C++, so that the time is the allocator's, and then times `torch.empty`.
"""

import csv
import ctypes
import multiprocessing
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch

import highwater

HERE = Path(__file__).parent
DEVICE_TYPES = {"cpu": 0, "cuda": 1}
ROUNDS, WARM_UP_PASSES, PASSES = 5, 8, 10


def events(trace: Path) -> torch.Tensor:
    """A row of slots and one of sizes, in which everything is freed by the end."""
    slots: dict[str, int] = {}
    rows: list[tuple[int, int]] = []
    with trace.open() as file:
        for row in csv.DictReader(file):
            if row["Action"] == "allocate":
                rows.append((slots.setdefault(row["Pointer"], len(rows)), int(row["Size"])))
            else:
                rows.append((slots.pop(row["Pointer"]), -1))
    return torch.tensor(rows + [(slot, -1) for slot in slots.values()]).t().contiguous()


def measure(library: Path, device: str, is_ours: bool, work: Path | int) -> float:
    if is_ours:
        highwater.torch.install(device=device)
    place = torch.empty(1, device=device).device
    if isinstance(work, int):
        return min(timeit.repeat(lambda: torch.empty(work, dtype=torch.uint8, device=place), number=50_000)) * 2e4
    replay, (slots, sizes) = ctypes.CDLL(str(library)).replay, events(work)
    replay.restype = ctypes.c_double
    arguments = [
        DEVICE_TYPES[device],
        *(ctypes.c_void_p(row.data_ptr()) for row in (slots, sizes)),
        ctypes.c_size_t(len(slots)),
    ]
    replay(*arguments, WARM_UP_PASSES)
    return float(replay(*arguments, PASSES))


def in_child(*arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(measure, *arguments).result()


def main(device: str) -> None:
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "replay.so"
        command = ["c++", "-std=c++20", "-O2", "-shared", "-fPIC", f"-I{root}/include", HERE / "allocation.cpp"]
        subprocess.run([*command, f"-L{root}/lib", "-lc10", "-o", library], check=True)
        print("| ns | PyTorch | highwater |\n|---|---|---|")
        traces = sorted((HERE.parent / "traces").glob("*.csv")) if device == "cuda" else []
        for work in [*traces, 4 << 10, 64 << 20]:
            rounds = [[in_child(library, device, is_ours, work) for is_ours in (False, True)] for _ in range(ROUNDS)]
            own, ours = map(median, zip(*rounds, strict=True))
            name = work.stem if isinstance(work, Path) else f"`torch.empty` of {work >> 10:,} KiB, and its free"
            print(f"| {name} | {own:.0f} | {ours:.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
