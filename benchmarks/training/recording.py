"""What `highwater record` costs, beside PyTorch's own history: `python recording.py cuda|cpu`.

Each figure is the least of several processes, which take turns, since other work on the machine only ever adds time.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROUNDS = 5
LONG_JOB_ALLOCATIONS = 20_000_000


def least_seconds(work: Callable[[], object], times: int) -> float:
    def timed() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(timed() for _ in range(times))


def allocation_ns(device: str, depth: int) -> float:
    """Of one `torch.empty` and its free, under that many Python frames."""
    import torch

    if depth > 3:
        return allocation_ns(device, depth - 1)
    place = torch.empty(1, device=device).device

    def allocate() -> None:
        # Enough for the recorder to thin its history several times.
        for _ in range(200_000):
            torch.empty(1024, device=place)

    return least_seconds(allocate, 3) / 200_000 * 1e9


def step_ms(device: str) -> float:
    """GPT-2's twelve layers under AdamW. On the CPU they are narrow, so that each operator has little to do."""
    import torch
    import transformers

    torch.set_num_threads(1)
    shape = transformers.GPT2Config(
        n_embd=768 if device == "cuda" else 192, vocab_size=2000, attn_implementation="eager"
    )
    model = transformers.GPT2LMHeadModel(shape).to(device)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.ones(2, 128, dtype=torch.long, device=device)

    def steps() -> None:
        for _ in range(4):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return least_seconds(steps, 25 if device == "cuda" else 4) / 4 * 1e3


def long_job_mib(device: str) -> float:
    """What the process gains over a job that leaks one small tensor in twenty, which fills the recorder's table."""
    import torch

    place, kept = torch.empty(1, device=device).device, []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(LONG_JOB_ALLOCATIONS // 20):
        kept.append([torch.empty(16, device=place) for _ in range(20)][0])  # noqa: RUF015
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_child(device: str, mode: str, what: str, folder: str) -> dict[str, float]:
    launcher = ["-m", "highwater", "record", "-o", f"{folder}/job.pickle"] if mode == "record" else []
    done = subprocess.run([sys.executable, *launcher, __file__, device, mode, what], capture_output=True, check=True)
    return dict(json.loads(done.stdout))


def measure(device: str, mode: str, what: str) -> dict[str, float]:
    import torch

    if mode == "history":
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    if what == "memory":
        return {"MiB gained by a long job": long_job_mib(device)}
    return {
        "A step, ms": step_ms(device),
        **{f"An allocation and its free under {depth} frames, ns": allocation_ns(device, depth) for depth in (10, 60)},
    }


def main(device: str) -> None:
    modes = ["plain", "record", *(["history"] if device == "cuda" else [])]
    with tempfile.TemporaryDirectory() as folder:
        rounds = [{mode: in_child(device, mode, "time", folder) for mode in modes} for _ in range(ROUNDS)]
        print("| |", " | ".join(modes), "|\n|---|" + "---|" * len(modes))
        for name in rounds[0]["plain"]:
            print(f"| {name} |", " | ".join(f"{min(it[mode][name] for it in rounds):,.1f}" for mode in modes), "|")
        plain, recorded = (in_child(device, mode, "memory", folder) for mode in modes[:2])
        for name in plain:
            print(f"| {name} | {plain[name]:,.0f} | {recorded[name]:,.0f} |")
        print(f"\nThe long job's file has {Path(folder, 'job.pickle').stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else print(json.dumps(measure(*sys.argv[1:])))
