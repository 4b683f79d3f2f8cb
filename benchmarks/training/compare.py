"""Step time and peak resident memory of the jobs in `jobs.py`, on highwater's pool and on three mallocs.

python compare.py --jemalloc libjemalloc.so.2 --mimalloc libmimalloc.so.3
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean, median

JOBS = Path(__file__).with_name("jobs.py")
STEPS = {"fine-tune": 10, "generate": 10, "resnet": 14}
WARM_UP_STEPS = 2


def run(launcher: list[str], preload: str, job: str) -> tuple[list[str], float, float]:
    """The job's results, its mean step in seconds, and the peak of its largest process in MiB."""
    command = [sys.executable, *launcher, str(JOBS), job, str(STEPS[job])]
    environment = os.environ | {"LD_PRELOAD": preload}
    child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert child.stdout is not None
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"failed: LD_PRELOAD={preload} {' '.join(command)}")
    report = json.loads(output)
    return report["results"], mean(report["step_seconds"][WARM_UP_STEPS:]), usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("jemalloc", "mimalloc"):
        parser.add_argument(
            f"--{name}", type=lambda path: Path(path).resolve(strict=True), required=True, metavar="LIBRARY"
        )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--job", choices=STEPS, action="append")
    arguments = parser.parse_args()
    allocators = {
        "glibc": ([], ""),
        "jemalloc": ([], str(arguments.jemalloc)),
        "mimalloc": ([], str(arguments.mimalloc)),
        "highwater": (["-m", "highwater", "run", "--device", "cpu"], ""),
    }

    print("| Job | Allocator | Step, ms | Peak resident, MiB |\n|---|---|---|---|")
    for job in arguments.job or STEPS:
        # In turns, so that a change in the machine's speed falls on all alike.
        rounds = [{name: run(*how, job) for name, how in allocators.items()} for _ in range(arguments.rounds)]
        for name in allocators:
            results, seconds, mebibytes = zip(*(each[name] for each in rounds), strict=True)
            if any(result != rounds[0]["glibc"][0] for result in results):
                sys.exit(f"{job} gave other results on {name}")
            columns = [[1000 * each for each in seconds], mebibytes]
            figures = [f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})" for values in columns]
            print("|", " | ".join([job, name, *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
