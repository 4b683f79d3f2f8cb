"""The pool beside PyTorch's allocator and `cudaMallocAsync`, on one trace."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import bundle
from .machine import Device, Machine
from .trial import Failed, Skipped, Trial

#: The program that writes the jobs which never repeat.
GENERATOR = "highwater-benchmarks"
#: Each peer's argument for `replay_peers`, and whether PyTorch expands its segments.
PEERS = {"PyTorch": ("torch", False), "PyTorch, expandable": ("torch", True), "cudaMallocAsync": ("async", False)}
#: A trace must leave the card this much for the context.
CONTEXT_BYTES = 1 << 30
ROW = "{:20} {:>21} {:>10} {:>13} {:>11} {:>14}"


@dataclass(frozen=True)
class Job:
    passes: int
    #: The most that the pool may reserve for each byte of the peak.
    most_reserved: float
    #: With one, the peers are left out, since they have no such setting.
    limit: str | None = None


RECORDED = Job(passes=8, most_reserved=1.05)
#: Each generated job's name for `GENERATOR`, and its events. The bounds are what PyTorch's expandable segments reserve.
NEVER_REPEATING = {
    "cat": ("cat", 8_000, Job(1, 1.5)),
    "decode": ("decode", 200_000, Job(1, 1.005)),
    "full": ("full", 200_000, Job(1, 1.36)),
    "full-in-22GiB": ("full", 200_000, Job(1, 1.101, "22GiB")),
    "random": ("random", 200_000, Job(1, 1.105)),
    "streams": ("streams", 200_000, Job(1, 1.65)),
}


def traces() -> list[Path]:
    folders = [bundle.ROOT / bundle.TRACES, bundle.ROOT.parent / "benchmarks/traces"]
    return sorted(next(filter(Path.is_dir, folders)).glob("*.csv"))


def generate_and_compare(name: str, trial: Trial, device: Device) -> None:
    kind, events, job = NEVER_REPEATING[name]
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, f"{kind}.csv")
        trial.run(GENERATOR, "generate", kind, str(events), trace)
        compare(trace, job, trial, device)


def compare(trace: Path, job: Job, trial: Trial, device: Device) -> None:
    """One allocator's failure does not lose the others' figures."""
    peak_bytes = json.loads(trial.run("highwater", "replay", trace, "--json").out)["peak_requested_bytes"]
    needed_bytes = peak_bytes * job.most_reserved + CONTEXT_BYTES
    if device.available_bytes is not None and device.available_bytes < needed_bytes:
        raise Skipped(f"it needs {needed_bytes / 2**30:.1f} GiB, and the card has {device.available_bytes / 2**30:.1f}")

    absence = None if job.limit else why_no_peers(trial.machine)
    if absence:
        trial.gaps.append(f"only the pool ran: {absence}")
    trial.show(ROW.format("", "reserved / requested", "whole job", "a warm event", "first pass", "moves"))
    failures = []
    for name in ["highwater", *([] if absence or job.limit else PEERS)]:
        try:
            if name in PEERS:
                peer(trial, device, trace, job, peak_bytes, name)
            else:
                pool(trial, device, trace, job, peak_bytes)
        except Failed as failure:
            failures.append(f"{name}: {failure}")
    if failures:
        raise Failed("\n".join(failures))


def pool(trial: Trial, device: Device, trace: Path, job: Job, peak_bytes: int) -> None:
    options = ["--device", device.id, "--passes", str(job.passes), *(["--limit", job.limit] if job.limit else [])]
    replay = json.loads(trial.run("highwater", "replay", trace, *options, "--json").out)
    ratio = replay["overall_peak_reserved_bytes"] / peak_bytes
    times_ms = [each["ns_per_event"] * replay["events"] / 1e6 for each in replay["passes"]]
    moves, move_ns = (sum(each[figure] for each in replay["passes"]) for figure in ("pages_moved", "move_ns"))
    moved = f"{moves} at {move_ns / moves / 1e3:.0f} us" if moves else "0"
    show(trial, f"highwater, {replay['pool']}", ratio, sum(times_ms), replay["warm_ns_per_event"], times_ms[0], moved)
    if not 1 <= ratio <= job.most_reserved:
        raise Failed(f"it reserved {ratio:.3f} times the peak, and may reserve {job.most_reserved}")


def peer(trial: Trial, device: Device, trace: Path, job: Job, peak_bytes: int, name: str) -> None:
    argument, expands = PEERS[name]
    if device.is_double and argument == "async":
        trial.gaps.append(f"the test double has no {name}")
        return
    if not trial.machine.may_exhaust and job is not RECORDED and name == "PyTorch":
        trial.gaps.append(f"{name}'s default mode may fill the card, and so needs --exhaust")
        return
    settings = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], f"expandable_segments:{expands}")
    settings["PASSES"] = str(job.passes)
    if device.is_double:
        settings["LD_PRELOAD"] = "libcudart_double.so"
    line = trial.run("replay_peers", argument, trace, accept=(0,), **settings).out
    if "out_of_memory" in line:
        trial.show(ROW.format(name, "ran out of memory", "", "", "", "").rstrip())
        return
    # `benchmarks/peers/measure` describes these.
    figures = dict(zip(line.split()[::2], map(float, line.split()[1::2]), strict=True))
    ratio = figures["reserved_all"] / peak_bytes
    show(trial, name, ratio, figures["all_ms"], figures.get("warm_ns_event"), figures["cold_ms"], "")
    if figures["live"] != peak_bytes or ratio < 1:
        raise Failed(f"its figures do not fit a trace whose peak is {peak_bytes} bytes")


def why_no_peers(machine: Machine) -> str | None:
    packed = machine.manifest.pytorch
    if not packed:
        return "the bundle was packed without PyTorch"
    if machine.pytorch != packed:
        return f"the bundle was packed for PyTorch {packed}, and this Python has {machine.pytorch or 'none'}"
    return None


def show(
    trial: Trial, name: str, ratio: float, all_ms: float, warm_ns: float | None, first_ms: float, moved: str
) -> None:
    passes = ["", ""] if warm_ns is None else [f"{warm_ns:.0f} ns", f"{first_ms:.0f} ms"]
    trial.show(ROW.format(name, f"{ratio:.4f}", f"{all_ms:.0f} ms", *passes, moved).rstrip())
