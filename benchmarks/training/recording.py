"""What `highwater record` costs, beside PyTorch's own history: `python recording.py cuda|cpu [--long]`.

The machine's speed drifts by more than we add. So one process of each mode stays alive, they take short turns, and a
figure is the median over all turns of several such groups.
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

GROUPS, TURNS, ALLOCATIONS = 2, 20, 20_000
LONG_JOB_ALLOCATIONS = 20_000_000


def allocate(device: object, depth: int) -> None:
    import torch

    if depth > 4:
        return allocate(device, depth - 1)
    for _ in range(ALLOCATIONS):
        torch.empty(1024, device=device)


def training(device: str) -> Callable[[], None]:
    """GPT-2's twelve layers under AdamW. On the CPU they are narrow, so that each operator has little to do."""
    import torch
    import transformers

    width = 768 if device == "cuda" else 192
    shape = transformers.GPT2Config(n_embd=width, vocab_size=2000, attn_implementation="eager")
    model = transformers.GPT2LMHeadModel(shape).to(device)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.ones(2, 128, dtype=torch.long, device=device)

    def steps() -> None:
        for _ in range(TASKS["step"][1][device]):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return steps


# Each with its row, and how many of that a turn has on each device.
TASKS = {
    "step": ("A step, µs", {"cuda": 5, "cpu": 1}),
    "10": ("An allocation and its free under 10 frames, µs", {"cuda": ALLOCATIONS, "cpu": ALLOCATIONS}),
    "60": ("The same under 60 frames, µs", {"cuda": ALLOCATIONS, "cpu": ALLOCATIONS}),
}


def serve(device: str, mode: str) -> None:
    """Answers each task's name with its seconds, and `long` with the MiB that the process gains."""
    import torch

    torch.set_num_threads(1)
    if mode == "history":
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    place = torch.empty(1, device=device).device
    tasks = {"step": training(device), **{depth: partial(allocate, place, int(depth)) for depth in ("10", "60")}}
    for name in map(str.strip, sys.stdin):
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if name in tasks:
            tasks[name]()
            print(time.perf_counter() - start, flush=True)
            continue
        # One small tensor in twenty leaks, which fills the recorder's table.
        kept = [[torch.empty(16, device=place) for _ in range(20)].pop() for _ in range(LONG_JOB_ALLOCATIONS // 20)]
        time.sleep(10)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, flush=True)
        del kept


def ask(server: "subprocess.Popen[str]", task: str) -> float:
    assert server.stdin
    assert server.stdout
    print(task, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main(device: str, output: Path, is_long: bool) -> None:
    modes = ["plain", "record", *(["history"] if device == "cuda" else [])]
    turns: dict[str, list[list[float]]] = {task: [] for task in TASKS}
    for group in range(GROUPS):
        with ExitStack() as stack:
            servers = []
            for mode in modes:
                launcher = ["-m", "highwater", "record", "-o", str(output)] if mode == "record" else []
                command, pipe = [sys.executable, *launcher, __file__, device, mode], subprocess.PIPE
                server = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
                servers.append(stack.enter_context(server))
            for task, rows in turns.items():
                rows += [[ask(server, task) for server in servers] for _ in range(TURNS + 3)][3:]
            if group == GROUPS - 1 and is_long:
                gains, file_bytes = [ask(server, "long") for server in servers[:2]], output.stat().st_size
    print("| | PyTorch |", " | ".join(f"Added by {mode}" for mode in modes[1:]), "|\n|---|" + "---|" * len(modes))
    for task, rows in turns.items():
        name, counts = TASKS[task]
        plain, *added = (median(row[at] - row[0] * bool(at) for row in rows) for at in range(len(modes)))
        cells = [f"{seconds / counts[device] * 1e6:,.2f} ({seconds / plain:.1%})" for seconds in added]
        print(f"| {name} | {plain / counts[device] * 1e6:,.2f} |", " | ".join(cells), "|")
    if is_long:
        print(f"| A long job's gain, MiB | {gains[0]:,.0f} | {gains[1] - gains[0]:,.0f} |")
        print(f"\nIts file has {file_bytes / 1e6:.1f} MB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[2:] in ([], ["--long"]):
            main(sys.argv[1], Path(folder, "job.pickle"), "--long" in sys.argv)
        else:
            serve(*sys.argv[1:])
