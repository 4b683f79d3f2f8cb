"""Times `highwater explain` on recordings of 1 GB beside Python's own load, and the page of a million events.

    large.py HIGHWATER FOLDER

The recordings are those of benchmarks/traces/t5-train.csv, repeated. It needs 12 GB of memory, Playwright and Chromium.
"""

import csv
import itertools
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

TRACE = Path(__file__).parents[2] / "benchmarks/traces/t5-train.csv"
ROUNDS = 3


def changes() -> Iterator[tuple[int, int]]:
    """Each event's address and size, which is negative for a free, for ever."""
    with TRACE.open() as file:
        rows = [(row["Action"], int(row["Pointer"], 16), int(row["Size"])) for row in csv.DictReader(file)]
    while True:
        live = {}
        for action, address, size in rows:
            if action == "allocate":
                live[address] = size
            yield address, size if action == "allocate" else -live.pop(address)
        yield from ((address, -size) for address, size in live.items())


def write_snapshot(path: Path, count: int) -> None:
    """As PyTorch's: frames are shared, and each event has a list of its own, here of 60 out of 2,000 stacks."""
    library = [
        {"filename": f"/env/site-packages/torch/nn/m{n}.py", "line": n, "name": f"f{n}"} for n in range(300, 900)
    ]
    own = [{"filename": "model.py", "line": n, "name": "forward"} for n in range(1, 201)]
    stacks = [[library[n % 500], own[n % 200], *library[n % 40 :][:58]] for n in range(2000)]
    events = []
    for index, (address, size) in enumerate(itertools.islice(changes(), count)):
        stack = stacks[(abs(size) // 512 + address) % len(stacks)]
        for action in ["alloc"] if size > 0 else ["free_requested", "free_completed"]:
            event = {"action": action, "addr": address << 20, "size": abs(size), "stream": 0, "time_us": 2**50 + index}
            events.append(event | {"frames": list(stack)})
    with path.open("wb") as file:
        pickle.dump({"segments": [], "device_traces": [events]}, file)


def write_profile(path: Path, count: int) -> None:
    with path.open("w") as file:
        file.write('{"traceEvents": [\n')
        total = 0
        for index, (address, size) in enumerate(itertools.islice(changes(), count)):
            total += size
            place = {"pid": 1, "tid": 1, "ts": 1e12 + 10 * index}
            spans = [("python_function", f"model.py({index % 200}): forward"), ("cpu_op", f"aten::op{index % 50}")]
            args = {"Addr": address, "Bytes": size, "Device Type": 1, "Device Id": 0, "Total Allocated": total}
            events: list[dict[str, Any]] = [{"ph": "i", "name": "[memory]", **place, "args": args}]
            events += [
                {"ph": "X", "cat": cat, "name": name, **place, "dur": 5, "args": {"Ev Idx": index}}
                for cat, name in spans
            ]
            file.writelines(json.dumps(event) + ",\n" for event in events)
        file.write("{}]}")


def measured(*command: str | Path) -> str:
    """The median of the seconds, and the peak resident memory."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0, command
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times):.1f} s, {usage.ru_maxrss >> 10} MiB"


def seconds_to_open(page: Path) -> float:
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("#flame button")
        tab.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return time.perf_counter() - start


def in_child(work: Any, *arguments: Any) -> None:
    """A child's peak memory starts from its parent's, so this process stays small."""
    if (pid := os.fork()) == 0:
        work(*arguments)
        os._exit(0)
    os.waitpid(pid, 0)


def main(highwater: str, folder: Path) -> None:
    print("| Recording | `explain` | Python's load |\n|---|---|---|")
    for name, write, count, loader in [
        ("large.pickle", write_snapshot, 3_700_000, "pickle"),
        ("large.json", write_profile, 2_200_000, "json"),
    ]:
        path = folder / name
        if not path.exists():
            in_child(write, path, count)
        load = f"import {loader}, os; {loader}.load(open({str(path)!r}, 'rb')); os._exit(0)"
        figures = [measured(highwater, "explain", path), measured(sys.executable, "-c", load)]
        print(f"| {loader}, {path.stat().st_size / 1e9:.2f} GB | {' | '.join(figures)} |", flush=True)
    in_child(write_snapshot, folder / "million.pickle", 1_000_000)
    page = folder / "million.html"
    subprocess.run(
        [highwater, "explain", folder / "million.pickle", "--html", page], stdout=subprocess.DEVNULL, check=True
    )
    seconds = statistics.median(seconds_to_open(page) for _ in range(ROUNDS))
    print(f"The page of a million events has {page.stat().st_size / 1e6:.0f} MB, and opens in {seconds:.1f} s.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve()) if len(sys.argv) == 3 else sys.exit(__doc__)
