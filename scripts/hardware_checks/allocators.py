"""The pool beside PyTorch's allocator and `cudaMallocAsync`, on one trace."""

import json
from pathlib import Path

from . import bundle
from .machine import Device, Machine
from .trial import Failed, Skipped, Trial

#: As many as `replay_peers` makes.
PASSES = 8
#: On a simulated card, the pool stays within 1.01 on each of the traces.
MOST_RESERVED_PER_REQUESTED = 1.03
#: Each peer's argument for `replay_peers`, and whether PyTorch expands its segments.
PEERS = {"PyTorch": ("torch", False), "PyTorch, expandable": ("torch", True), "cudaMallocAsync": ("async", False)}
#: A trace must leave the card this much for the context.
CONTEXT_BYTES = 1 << 30
ROW = "{:20} {:>21} {:>16} {:>11}"


def traces() -> list[Path]:
    folders = [bundle.ROOT / bundle.TRACES, bundle.ROOT.parent / "benchmarks/traces"]
    return sorted(next(filter(Path.is_dir, folders)).glob("*.csv"))


def compare(trace: Path, trial: Trial, device: Device) -> None:
    """One allocator's failure does not lose the others' figures."""
    peak_bytes = json.loads(trial.run("highwater", "replay", trace, "--json").out)["peak_requested_bytes"]
    needed_bytes = peak_bytes * MOST_RESERVED_PER_REQUESTED + CONTEXT_BYTES
    if device.available_bytes is not None and device.available_bytes < needed_bytes:
        raise Skipped(f"it needs {needed_bytes / 2**30:.1f} GiB, and the card has {device.available_bytes / 2**30:.1f}")

    absence = why_no_peers(trial.machine)
    if absence:
        trial.gaps.append(f"only the pool ran: {absence}")
    trial.show(ROW.format("", "reserved / requested", "a warm event", "first pass"))
    failures = []
    for name in ["highwater", *([] if absence else PEERS)]:
        try:
            if name in PEERS:
                peer(trial, device, trace, peak_bytes, name)
            else:
                pool(trial, device, trace, peak_bytes)
        except Failed as failure:
            failures.append(f"{name}: {failure}")
    if failures:
        raise Failed("\n".join(failures))


def pool(trial: Trial, device: Device, trace: Path, peak_bytes: int) -> None:
    command = ["highwater", "replay", str(trace), "--device", device.id, "--passes", str(PASSES), "--json"]
    replay = json.loads(trial.run(*command).out)
    ratio = replay["overall_peak_reserved_bytes"] / peak_bytes
    first_ms = replay["passes"][0]["ns_per_event"] * replay["events"] / 1e6
    show(trial, f"highwater, {replay['pool']}", ratio, replay["warm_ns_per_event"], first_ms)
    if not 1 <= ratio <= MOST_RESERVED_PER_REQUESTED:
        raise Failed(f"it reserved {ratio:.3f} times the peak, and may reserve {MOST_RESERVED_PER_REQUESTED}")


def peer(trial: Trial, device: Device, trace: Path, peak_bytes: int, name: str) -> None:
    argument, expands = PEERS[name]
    if device.is_double and argument == "async":
        trial.gaps.append(f"the test double has no {name}")
        return
    settings = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], f"expandable_segments:{expands}")
    if device.is_double:
        settings["LD_PRELOAD"] = "libcudart_double.so"
    line = trial.run("replay_peers", argument, trace, accept=(0,), **settings).out
    if "out_of_memory" in line:
        trial.show(ROW.format(name, "ran out of memory", "", "").rstrip())
        return
    # `benchmarks/peers/measure` describes these.
    figures = dict(zip(line.split()[::2], map(float, line.split()[1::2]), strict=True))
    show(trial, name, figures["reserved_all"] / peak_bytes, figures["warm_ns_event"], figures["cold_ms"])
    if figures["live"] != peak_bytes or figures["reserved_all"] < peak_bytes:
        raise Failed(f"its figures do not fit a trace whose peak is {peak_bytes} bytes")


def why_no_peers(machine: Machine) -> str | None:
    packed = machine.manifest.pytorch
    if not packed:
        return "the bundle was packed without PyTorch"
    if machine.pytorch != packed:
        return f"the bundle was packed for PyTorch {packed}, and this Python has {machine.pytorch or 'none'}"
    return None


def show(trial: Trial, name: str, ratio: float, warm_ns: float, first_ms: float) -> None:
    trial.show(ROW.format(name, f"{ratio:.4f}", f"{warm_ns:.0f} ns", f"{first_ms:.0f} ms"))
