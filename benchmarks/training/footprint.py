"""Resident memory and CPU time of the patterns in `patterns.py`, on glibc and under `highwater run`.

python footprint.py [--torch]
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import median

import patterns

LAUNCHERS = {"glibc": [], "highwater": ["-m", "highwater", "run", "--device", "cpu"]}
COLUMNS = {"end_mib": ("At the end, MiB", 0), "peak_mib": ("Peak, MiB", 0), "seconds": ("CPU time, s", 2)}


def run(launcher: list[str], *arguments: str) -> dict[str, float]:
    command = [sys.executable, *launcher, patterns.__file__, *arguments]
    # OpenBLAS's threads spin for a while after they start, which would count as CPU time.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", help="use PyTorch's tensors in place of NumPy's arrays")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pattern", choices=patterns.PATTERNS, action="append")
    arguments = parser.parse_args()
    library, left_out = ("torch", patterns.FOR_NUMPY_ONLY) if arguments.torch else ("numpy", set())

    print("| Pattern |", " | ".join(title for title, _ in COLUMNS.values()), "|\n|---|---|---|---|")
    for name in arguments.pattern or [name for name in patterns.PATTERNS if name not in left_out]:
        # In turns, so that a change in the machine's speed falls on both alike.
        rounds = [[run(launcher, name, library) for launcher in LAUNCHERS.values()] for _ in range(arguments.rounds)]
        cells = [
            " / ".join(f"{median(each[key] for each in side):,.{digits}f}" for side in zip(*rounds, strict=True))
            for key, (_, digits) in COLUMNS.items()
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
