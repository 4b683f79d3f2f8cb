"""Plain PyTorch programs, whose output must not depend on which allocator serves them.

`python scenarios.py NAME` prints one JSON value. With several names, it imports PyTorch once, forks for each, and
prints one object by name. The variable SCENARIO_SETUP holds code that each process runs before CUDA starts.

They run on the test doubles, with their default cards. Kernels compute nothing there, so data moves only by copies.
Sizes above 1 MiB round to multiples of 2 MiB, so that PyTorch's allocator leaves no remainder in a block.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
PER_THREAD_STREAM = 2
COUNTED = ("allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes")
SCENARIOS = {}

torch = None


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def take(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def filled(size, value, device="cuda"):
    return take(size, device).copy_(torch.full((size,), value, dtype=torch.uint8))


def contents(tensor):
    """The least and the greatest byte."""
    return [int(bound) for bound in tensor.cpu().aminmax()]


def extent(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes


def overlap(first, second):
    return first[0] < second[1] and second[0] < first[1]


def counted(stats):
    """The statistics that do not depend on how memory is reserved."""
    kept = (*COUNTED, "oversize_allocations", "num_ooms", "max_split_size")
    return {key: value for key, value in stats.items() if key.partition(".")[0] in kept}


def current(device=None):
    stats = torch.cuda.memory_stats(device)
    return {name: stats[f"{name}.all.current"] for name in COUNTED}


def settled():
    """The figures once all work is done. PyTorch notices finished work only when it next allocates."""
    torch.cuda.synchronize()
    take(1)
    return current()


def emptied(device=0):
    """Whether emptying the cache leaves nothing reserved."""
    gc.collect()
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device) == 0


def outcome(function, *arguments):
    """The type of what a call raises, or "ok"."""
    try:
        function(*arguments)
    except Exception as error:
        return type(error).__name__
    return "ok"


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


@contextlib.contextmanager
def held(stream):
    """Keeps a stream from starting on what is queued meanwhile."""
    driver("double_hold", ctypes.c_void_p(stream.cuda_stream))
    try:
        yield
    finally:
        driver("double_release", ctypes.c_void_p(stream.cuda_stream))


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def churn():
    """Allocates on both sides of the small pool's bound, and returns what is still live."""
    tensors = [take(size) for size in (1, 512, 513, 100 * KIB, MIB, 2 * MIB, 4 * MIB - 100, 30 * MIB)]
    del tensors[7], tensors[3]
    return [*tensors, take(6 * MIB)]


# Statistics


@scenario
def stats():
    torch.cuda.init()
    before = counted(torch.cuda.memory_stats())
    _live = churn()
    return {
        "keys": list(torch.cuda.memory_stats()),
        "before": before,
        "after": counted(torch.cuda.memory_stats()),
        "shorthands": [torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()],
        "reserved covers allocated": torch.cuda.memory_reserved() >= torch.cuda.memory_allocated(),
        "contexts": [torch._C._cuda_hasPrimaryContext(device) for device in range(3)],
        "peak covers reserved": torch.cuda.max_memory_reserved() >= torch.cuda.memory_reserved(),
    }


@scenario
def summary():
    _live = churn()
    sections = torch.cuda.memory_summary().split("|" + "-" * 75 + "|\n")
    varying = ("reserved", "Non-releasable", "segments", "retries")
    return [section.splitlines() for section in sections if not any(word in section for word in varying)]


@scenario
def resets():
    live = churn()
    torch.cuda.reset_peak_memory_stats()
    after_peak = counted(torch.cuda.memory_stats())
    outcome(take, 4096 * MIB)
    torch.cuda.reset_accumulated_memory_stats()
    after_accumulated = counted(torch.cuda.memory_stats())
    live.pop()
    take(2 * MIB)
    return [after_peak, after_accumulated, counted(torch.cuda.memory_stats())]


@scenario
def accelerator():
    api = torch.accelerator
    live = churn()
    result = {
        "keys": list(api.memory_stats()),
        "stats": counted(api.memory_stats()),
        "shorthands": [api.memory_allocated(), api.max_memory_allocated()],
        "reserved agrees": api.memory_reserved() == torch.cuda.memory_reserved() <= api.max_memory_reserved(),
        "total": api.get_memory_info()[1],
        "free agrees": api.get_memory_info()[0] == torch.cuda.mem_get_info()[0],
    }
    api.reset_peak_memory_stats()
    api.reset_accumulated_memory_stats()
    result["after resets"] = counted(api.memory_stats())
    live.clear()
    api.empty_cache()
    return result | {"emptied": api.memory_reserved() == 0}


@scenario
def training_step():
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 8)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    figures = []
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.randn(32, 64, device="cuda")) + torch.zeros(8, device="cuda")).sum().backward()
        optimizer.step()
        figures.append(current())
    return [figures, counted(torch.cuda.memory_stats())]


@scenario
def profiler():
    _before = take(2 * MIB)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        small, large = take(1000), take(4 * MIB)
        _sum = small + 1
        del small, large
        outcome(take, 4096 * MIB)
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return {
        "events": [
            [event["name"], *(event["args"][key] for key in ("Device Id", "Bytes", "Total Allocated"))]
            for event in events
            if event["name"] in ("[memory]", "[OutOfMemory]") and event["args"]["Device Type"] == 1
        ],
        "operators": {
            row.key: row.self_device_memory_usage for row in profile.key_averages() if row.key.startswith("aten::")
        },
    }


# History and snapshots


def stack(frames):
    """This file's functions, from the innermost to the scenario."""
    names = [frame["name"] for frame in frames if frame["filename"] == __file__]
    return names[: next((at + 1 for at, name in enumerate(names) if name in SCENARIOS), len(names))]


def trace(snapshot, device=0):
    """The entries about tensors. Each address is replaced by the number of the allocation that it belongs to."""
    entries, numbers = [], {}
    for entry in snapshot["device_traces"][device]:
        action = entry["action"]
        if action == "alloc":
            numbers[entry["addr"]] = sum(each[0] == "alloc" for each in entries)
        if action in ("alloc", "free_requested", "free_completed", "oom"):
            place = numbers.get(entry.get("addr"))
            entries.append([action, place, entry["size"], entry["stream"] == 0, stack(entry.get("frames", []))])
    return entries


def live_blocks(segments):
    return sorted(
        [block["requested_size"], block["size"], block["state"], segment["device"], stack(block["frames"])]
        for segment in segments
        for block in segment["blocks"]
        if block["state"] != "inactive"
    )


def is_consistent(segment):
    blocks = segment["blocks"]
    ends = [block["address"] + block["size"] for block in blocks]
    return (
        [block["address"] for block in blocks] == [segment["address"], *ends[:-1]]
        and ends[-1] == segment["address"] + segment["total_size"]
        and segment["allocated_size"] == sum(block["size"] for block in blocks if block["state"] == "active_allocated")
        and segment["active_size"] == sum(block["size"] for block in blocks if block["state"] != "inactive")
    )


def make_weights():
    return take(4 * MIB - 100)


def make_scratch():
    return take(1000)


@scenario
def history():
    _unrecorded = take(2 * MIB)
    torch.cuda.memory._record_memory_history(stacks="python")
    weights, scratch = make_weights(), make_scratch()
    del scratch
    outcome(take, 4096 * MIB)
    snapshot = torch.cuda.memory._snapshot()
    with tempfile.TemporaryDirectory() as folder:
        torch.cuda.memory._dump_snapshot(f"{folder}/snapshot.pickle")
        dumped = pickle.loads(Path(folder, "snapshot.pickle").read_bytes())
    segments, entries = snapshot["segments"], snapshot["device_traces"][0]
    result = {
        "keys": [sorted(snapshot), sorted(segments[0])],
        "entry keys": {entry["action"]: sorted(entry) for entry in entries if "segment" not in entry["action"]},
        "trace": trace(snapshot),
        "blocks": live_blocks(segments),
        "dumped": [trace(dumped), live_blocks(dumped["segments"])],
        "address is the tensor's": next(e["addr"] for e in entries if e["action"] == "alloc") == weights.data_ptr(),
        "segments are consistent": all(map(is_consistent, segments)),
        "segments are what is reserved": sum(s["total_size"] for s in segments) == torch.cuda.memory_reserved(),
        "enabled": torch._C._cuda_isHistoryEnabled(),
    }
    torch.cuda.memory._record_memory_history(None)
    make_scratch()
    return result | {"stopped": [torch._C._cuda_isHistoryEnabled(), trace(torch.cuda.memory._snapshot())]}


@scenario
def history_keeps_the_latest_entries():
    # This keeps a segment, so that no entry about one takes a place in the ring.
    _anchor = take(1)
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=7)
    for size in range(1, 11):
        take(size * 512)
    return trace(torch.cuda.memory._snapshot())


@scenario
def history_contexts():
    result = {}
    for enabled, context in (("state", "state"), ("all", None), ("all", "state"), ("all", "alloc"), ("all", "all")):
        torch.cuda.memory._record_memory_history(enabled, context, stacks="python", clear_history=True)
        weights = make_weights()
        make_scratch()
        snapshot = torch.cuda.memory._snapshot()
        result[f"{enabled}, {context}"] = [trace(snapshot), live_blocks(snapshot["segments"])]
        torch.cuda.memory._record_memory_history(None)
        del weights
    return result


@scenario
def history_of_a_deferred_free():
    torch.cuda.memory._record_memory_history(stacks="python")
    side, weights = torch.cuda.Stream(), make_weights()
    with held(side):
        weights.record_stream(side)
        del weights
        make_scratch()
        waiting = torch.cuda.memory._snapshot()
    settled()
    done = torch.cuda.memory._snapshot()
    return [[trace(snapshot), live_blocks(snapshot["segments"])] for snapshot in (waiting, done)]


# Limits


@scenario
def fraction_before_allocations():
    default = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(0.25)
    _live = take(300 * MIB)
    return {
        "fractions": [default, *map(torch.cuda.get_per_process_memory_fraction, (0, 1))],
        "within": outcome(take, 40 * MIB),
        "beyond": outcome(take, 100 * MIB),
        "other device": outcome(take, 500 * MIB, "cuda:1"),
        "bad": [outcome(torch.cuda.set_per_process_memory_fraction, value) for value in (-0.1, 1.5, 1)],
    }


@scenario
def fraction_after_allocations():
    live = filled(2 * MIB, 7), take(300 * MIB)
    result = {}
    for name, fraction in (("above", 0.5), ("just above", 0.25), ("below", 0.125), ("none", 0.0), ("whole", 1.0)):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(fraction)
        result[name] = [torch.cuda.get_per_process_memory_fraction(), outcome(take, 200 * MIB), contents(live[0])]
    torch.cuda.set_per_process_memory_fraction(0.125)
    del live
    torch.cuda.empty_cache()
    return result | {"after freeing": outcome(take, 100 * MIB), "ooms": torch.cuda.memory_stats()["num_ooms"]}


@scenario
def out_of_memory():
    seen = []

    def observe(device, size, allowed, free):
        # Observers take snapshots, so the allocator must have let go of its lock.
        seen.append([device, size, allowed, free <= allowed, live_blocks(torch.cuda.memory._snapshot()["segments"])])

    live = take(600 * MIB)
    torch._C._cuda_attach_out_of_memory_observer(observe)
    try:
        take(700 * MIB)
    except torch.OutOfMemoryError as error:
        message = str(error).split(". ")[:2]
    del live
    return {
        "message": message,
        "observed": list(seen),
        "idle memory is given up": outcome(take, 900 * MIB),
        "absurd": outcome(take, 1 << 61),
        "stats": counted(torch.cuda.memory_stats()),
    }


@scenario
def out_of_memory_waits_for_other_streams():
    side, first = torch.cuda.Stream(), take(600 * MIB)
    driver("double_hold", ctypes.c_void_p(side.cuda_stream))
    first.record_stream(side)
    del first
    release = threading.Timer(0.2, driver, ("double_release", ctypes.c_void_p(side.cuda_stream)))
    release.start()
    result = outcome(take, 600 * MIB)
    release.join()
    return [result, settled()]


# Plain allocations


@scenario
def alignment():
    tensors = [take(size) for size in (1, 2, 255, 256, 257, 511, 513, 1000, 70001, MIB, MIB + 1, 3 * MIB + 257) * 2]
    extents = sorted(map(extent, tensors))
    return {
        "remainders": sorted({start % 512 for start, _ in extents}),
        "overlap": any(map(overlap, extents, extents[1:])),
        "empty": take(0).data_ptr(),
    }


@scenario
def raw_allocations():
    alloc, delete = torch.cuda.caching_allocator_alloc, torch.cuda.caching_allocator_delete
    pointers = [alloc(1000), alloc(4 * MIB, stream=torch.cuda.Stream()), alloc(512, device=1), alloc(0)]
    result = {"nothing": pointers[3], "remainders": [p % 512 for p in pointers], "live": [current(0), current(1)]}
    result["deletes"] = [outcome(delete, pointer) for pointer in pointers]
    result["unknown"] = outcome(delete, 512)
    return result | {"after": [counted(torch.cuda.memory_stats(device)) for device in (0, 1)]}


@scenario
def empty_cache():
    torch.cuda.empty_cache()
    starts_cuda = torch.cuda.is_initialized()
    free = torch.cuda.mem_get_info()[0]
    kept = filled(2 * MIB, 7)
    take(400 * MIB)
    torch.cuda.empty_cache()
    result = {"starts CUDA": starts_cuda, "kept": contents(kept), "live": current()}
    result["idle memory is returned"] = torch.cuda.mem_get_info()[0] > free - 100 * MIB
    del kept
    return result | {"emptied": emptied(), "all is returned": torch.cuda.mem_get_info()[0] == free}


@scenario
def pinned_memory():
    source = torch.full((2 * MIB,), 7, dtype=torch.uint8).pin_memory()
    back = source.cuda(non_blocking=True).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    return [source.is_pinned(), back.is_pinned(), contents(back), current()]


@scenario
def two_devices():
    first = filled(4 * MIB, 7, "cuda:0")
    second = first.to("cuda:1")
    third = filled(1000, 9, "cuda:1").to("cuda:0")
    with torch.cuda.device(1):
        late = filled(40 * MIB, 5)
    result = {
        "contents": [contents(second), contents(third), contents(late.to("cuda:0"))],
        "stats": [counted(torch.cuda.memory_stats(device)) for device in range(3)],
        "blocks": live_blocks(torch.cuda.memory_snapshot()),
        "current device": torch.cuda.current_device(),
    }
    del first, second, third, late
    return result | {"emptied": [emptied(0), emptied(1)]}


@scenario
def cudnn_benchmark():
    """The search takes the largest workspace that the allocator's `cacheInfo` allows: 256 MiB, then 64 MiB."""
    os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"
    torch.backends.cudnn.benchmark = True
    weight, peaks, ballast = torch.empty(8, 4, 3, 3, device="cuda"), [], []
    for batch in (1, 2):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.nn.functional.conv2d(torch.empty(batch, 4, 16, 16, device="cuda"), weight)
        peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        torch.cuda.empty_cache()
        ballast.append(take(800 * MIB if batch == 1 else 0))
    return peaks


# Streams


def lend(home, borrower):
    """Frees a tensor of one stream while another has yet to read it, and then tempts the allocator to reuse it."""
    with torch.cuda.stream(borrower):
        copy = take(4 * MIB)
    with torch.cuda.stream(home):
        lent = filled(4 * MIB, 7)
        place = extent(lent)
        home.synchronize()
        with held(borrower):
            with torch.cuda.stream(borrower):
                copy.copy_(lent)
            lent.record_stream(borrower)
            del lent
            freed = current()
            others = [filled(4 * MIB, 9) for _ in range(6)]
            home.synchronize()
            result = {"freed": freed, "busy": current(), "reused": any(overlap(place, extent(t)) for t in others)}
    borrower.synchronize()
    return result | {"copy": contents(copy), "settled": settled()}


@scenario
def record_stream():
    default, side = torch.cuda.default_stream(), torch.cuda.Stream()
    result = {"to a side stream": lend(default, side), "to the default stream": lend(side, default)}
    own = take(2 * MIB)
    own.record_stream(default)
    del own
    take(0).record_stream(side)
    return result | {"to its own stream": current(), "stats": counted(torch.cuda.memory_stats()), "emptied": emptied()}


@scenario
def streams_do_not_share_busy_memory():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        source, copy = filled(4 * MIB, 7), take(4 * MIB)
        with held(first):
            copy.copy_(source)
            del source
            with torch.cuda.stream(second):
                others = [filled(4 * MIB, 9) for _ in range(6)]
        return [contents(copy), contents(others[0]), settled()]


@scenario
def undeclared_reader():
    """No `record_stream` is needed if the home stream waits for the reader before it next allocates, as in FSDP."""
    home, reader, third = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(reader):
        copy = filled(60 * MIB, 0)
    with torch.cuda.stream(third):
        nines = filled(60 * MIB, 9)
    with torch.cuda.stream(home):
        source = filled(60 * MIB, 1)
    torch.cuda.synchronize()
    with held(reader):
        with torch.cuda.stream(reader):
            copy.copy_(source)
        del source
        with torch.cuda.stream(third):
            take(60 * MIB).copy_(nines)
            third.synchronize()
        home.wait_stream(reader)
    torch.cuda.synchronize()
    first = contents(copy)

    with torch.cuda.stream(home):
        source = filled(60 * MIB, 2)
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        copy.copy_(source)
    del source
    torch.cuda.empty_cache()
    return [first, contents(copy)]


@scenario
def caching_disabled_at_a_free():
    take(1)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        tensors = [filled(1000, value) for value in range(3)]
    tensors.append(take(1000))
    torch.cuda.memory.caching_allocator_enable(False)
    tensors = [tensors[1], filled(1000, 5)]
    torch.cuda.memory.caching_allocator_enable(True)
    return [[contents(tensor) for tensor in tensors], current(), pool.use_count()]


@scenario
def traced_for_the_sanitizer():
    from torch.cuda import _gpu_trace

    victims, seen = [take(10)], []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(lambda _: seen.append("allocation") or victims.clear())
    _gpu_trace.register_callback_for_memory_deallocation(lambda _: seen.append("free"))
    take(10)
    return seen


@scenario
def per_thread_streams():
    take(1)
    own = torch.cuda.ExternalStream(PER_THREAD_STREAM)

    def work():
        with torch.cuda.stream(own):
            tensor = filled(4 * MIB, 5).clone()
            own.synchronize()
            return tensor

    result = {"from": lend(own, torch.cuda.Stream()), "to": lend(torch.cuda.Stream(), own)}
    result["in a thread that has ended"] = contents(in_thread(work))
    return result | {"emptied": emptied()}


@scenario
def external_streams():
    """With expandable segments PyTorch's allocator waits for a destroyed stream, here and in the next, and aborts."""
    take(1)
    rounds = []
    for _ in range(2):
        handle = ctypes.c_void_p()
        driver("cuStreamCreate", ctypes.byref(handle), 1)
        stream = torch.cuda.ExternalStream(handle.value)
        rounds.append([lend(stream, torch.cuda.default_stream()), lend(torch.cuda.default_stream(), stream)])
        with torch.cuda.stream(stream):
            survivor = filled(30 * MIB, 3)
            filled(30 * MIB, 4)
        stream.synchronize()
        driver("cuStreamDestroy_v2", handle)
        # Neither the idle memory of that stream nor its last tensor may lead the allocator to use it again.
        rounds.append([contents(filled(30 * MIB, 5)), contents(survivor)])
        del survivor
        rounds.append([outcome(take, 980 * MIB), emptied()])
    return rounds


@scenario
def green_context_streams():
    take(1)
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    stream, default = context.Stream(), torch.cuda.default_stream()
    result = {"from": lend(stream, default), "to": lend(default, stream)}
    with torch.cuda.stream(stream):
        survivor = filled(30 * MIB, 3)
    stream.synchronize()
    del stream, context
    result["after the context"] = [contents(survivor), contents(filled(30 * MIB, 5))]
    del survivor
    return result | {"emptied": emptied()}


# Graphs


def replayed(graph, source, value, *outputs):
    source.copy_(filled(source.numel(), value))
    graph.replay()
    return [contents(output) for output in outputs]


@scenario
def graph_replay():
    source, graph = filled(4 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        middle = source.clone()
        place, output = extent(middle), middle.clone()
        del middle
    result = {"captured": current(), "first": replayed(graph, source, 2, output)}
    torch.cuda.empty_cache()
    others = [filled(4 * MIB, 9) for _ in range(8)]
    result["second"] = replayed(graph, source, 3, output)
    result["others"] = [[overlap(place, extent(other)), contents(other)] for other in others]
    del graph
    torch.cuda.empty_cache()
    result["output outlives the graph"] = contents(output)
    del source, output, others
    return result | {"stats": counted(torch.cuda.memory_stats()), "emptied": emptied()}


@scenario
def graphs_share_a_pool():
    source, pool = filled(2 * MIB, 1), torch.cuda.graph_pool_handle()
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(4)], []
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            # Four of these fit on the card only if the graphs share them.
            scratch = take(400 * MIB)
            outputs.append(scratch[: 2 * MIB].copy_(outputs[-1] if outputs else source).clone())
            del scratch
    result = {
        "outputs": [replayed(graph, source, 5, output) for graph, output in zip(graphs, outputs, strict=True)],
        "pools": [graph.pool() == pool for graph in graphs],
        "in the pool": live_blocks(s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == pool),
    }
    del graphs[:3]
    torch.cuda.empty_cache()
    outputs[2].copy_(filled(2 * MIB, 6))
    result["last graph"] = replayed(graph, source, 7, outputs[3])
    del graph, graphs, outputs, source
    return result | {"emptied": emptied()}


@scenario
def random_numbers_after_capture():
    torch.cuda.init()
    torch.cuda.manual_seed(1)
    generator, graph = torch.cuda.default_generators[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noise = torch.randn(1000, device="cuda")
    steps = [[generator.get_offset(), current()]]
    for step in (graph.replay, lambda: torch.randn(1000, device="cuda"), graph.replay, graph.reset):
        step()
        steps.append([generator.get_offset(), current()])
    del graph, step, noise
    return [steps, outcome(lambda: torch.randn(10, device="cuda")), settled()]


@scenario
def capture_forks_to_another_stream():
    source, side, graph = filled(4 * MIB, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        main, lent = torch.cuda.current_stream(), source.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            on_side = lent.clone().clone()
        lent.record_stream(side)
        del lent
        on_main = source.clone().clone()
        during = current()
        main.wait_stream(side)
    torch.cuda.empty_cache()
    result = {"during": during, "outputs": replayed(graph, source, 2, on_side, on_main), "settled": settled()}
    del graph, source, on_side, on_main
    return result | {"emptied": emptied()}


@scenario
def frees_during_a_capture():
    source, side, graph = filled(4 * MIB, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    older = [take(4 * MIB) for _ in range(3)]
    older[1].record_stream(side)
    older[2].record_stream(side)
    with torch.cuda.graph(graph):
        older.pop()
        in_thread(older.clear)
        output = source.clone().clone()
        during = current()
    others = [filled(4 * MIB, 9) for _ in range(6)]
    result = {"during": during, "output": replayed(graph, source, 2, output, *others), "settled": settled()}
    del graph, source, output, others
    return result | {"emptied": emptied()}


@scenario
def allocations_beside_a_capture():
    """They do not join its pool. In the global mode, the `cudaMalloc` of PyTorch's allocator would spoil it."""
    source, side, graph = filled(4 * MIB, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        output = source.clone()
        with torch.cuda.stream(side):
            outside = take(100 * MIB)
            take(50 * MIB)
        from_thread = in_thread(lambda: take(60 * MIB))
        during = current()
    pools = {True: [], False: []}
    for segment in torch.cuda.memory_snapshot():
        pools[segment["segment_pool_id"] == graph.pool()].append(segment)
    result = {
        "during": during,
        "output": replayed(graph, source, 2, output),
        "settled": settled(),
        "inside": live_blocks(pools[True]),
        "outside": live_blocks(pools[False]),
    }
    del graph, source, output, outside, from_thread
    return result | {"emptied": emptied()}


@scenario
def out_of_memory_in_a_capture():
    source, graph = filled(2 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        refused = outcome(take, 4096 * MIB)
        output = source.clone()
    return [refused, replayed(graph, source, 2, output), current()]


@scenario
def graphed_module():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).cuda()
    batch = torch.randn(8, 64, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(model, (batch,))
    figures = []
    for _ in range(2):
        graphed(batch).sum().backward()
        figures.append(settled())
    return figures


def checkpoints_restored():
    from torch._inductor.cudagraph_trees import get_container

    return get_container(0).tree_manager.debug_checkpointing_counter


@scenario
def cudagraph_trees():
    """A new branch after a replay makes the tree restore the pool from a checkpoint."""
    from torch._inductor import config
    from torch._inductor.cudagraph_trees import cudagraphify_impl, reset_cudagraph_trees

    def graphed(copies, static_inputs=()):
        def model(inputs):
            tensor = inputs.pop()
            return [tensor.clone().clone() for _ in range(copies)]

        settings = {"device_index": 0, "is_backward": False, "is_inference": True, "stack_traces": [None] * copies}
        return cudagraphify_impl(model, [source], static_inputs, **settings)

    config.triton.slow_path_cudagraph_asserts = True
    # The tree would copy an input that is not static with a kernel, which moves nothing here.
    source = take(2 * MIB)
    root, left, right = graphed(3, [0]), graphed(1), graphed(2)
    steps = []
    for value, branch in enumerate([left] * 3 + [right] * 3 + [left, right], start=1):
        torch.compiler.cudagraph_mark_step_begin()
        kept, passed, dropped = root([source.copy_(filled(2 * MIB, value))])
        del dropped
        outputs = branch([passed])
        steps.append([[contents(tensor) for tensor in (kept, *outputs)], checkpoints_restored(), current()])
        del kept, passed, outputs
    del root, left, right, branch
    source = None
    reset_cudagraph_trees()
    return [steps, emptied()]


@scenario
def reduce_overhead():
    """The same through the compiler. It is slow, since Triton compiles its kernels and its launcher."""
    from torch._inductor import config

    config.compile_threads = 1
    config.triton.autotune_pointwise = False
    root = torch.compile(lambda x: x + 1, mode="reduce-overhead")
    left = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    right = torch.compile(lambda x: (x - 3, x * 5), mode="reduce-overhead")
    steps = []
    for branch in [left] * 3 + [right] * 3 + [left]:
        torch.compiler.cudagraph_mark_step_begin()
        outputs = branch(root(torch.empty(1024, device="cuda")))
        steps.append([checkpoints_restored(), current()])
        del outputs
    return steps


# Pools


@scenario
def mem_pool():
    outside, pool = filled(2 * MIB, 1), torch.cuda.MemPool()
    counts = [pool.use_count()]
    with torch.cuda.use_mem_pool(pool):
        counts.append(pool.use_count())
        inside, scratch = [filled(4 * MIB, 2), take(1000)], take(30 * MIB)
        from_thread = in_thread(lambda: take(6 * MIB))
    place = extent(scratch)
    del scratch
    later = take(30 * MIB)
    result = {
        "use counts": [*counts, pool.use_count()],
        "in the pool": live_blocks(pool.snapshot()),
        "ids agree": all(segment["segment_pool_id"] == pool.id for segment in pool.snapshot()),
        "its idle memory is lent": overlap(place, extent(later)),
        "live": current(),
    }
    del pool
    torch.cuda.empty_cache()
    result["tensor outlives the pool"] = contents(inside[0])
    del outside, inside, from_thread, later
    return result | {"emptied": emptied()}


@scenario
def mem_pool_used_on_oom():
    result = []
    for use_on_oom in (False, True):
        pool = torch.cuda.MemPool(use_on_oom=use_on_oom)
        with torch.cuda.use_mem_pool(pool):
            take(600 * MIB)
        result.append(outcome(take, 600 * MIB))
        del pool
        result.append(emptied())
    return result


@scenario
def mem_pool_that_sleeps():
    with tempfile.TemporaryDirectory() as folder:
        path, source = f"{folder}/sleeping_allocator.so", Path(__file__).with_name("sleeping_allocator.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", path], check=True)
        library = ctypes.CDLL(path)
        allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "sleeping_alloc", "sleeping_free")

    def owns(address):
        return bool(library.owns(ctypes.c_uint64(address)))

    outside, pool = filled(2 * MIB, 1), torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        weights, bias, cache = filled(4 * MIB, 2), filled(1000, 3), take(600 * MIB)
    result = {
        "owned": [owns(tensor.data_ptr()) for tensor in (outside, weights, bias, cache)],
        "segments are its own": all(owns(segment["address"]) for segment in pool.snapshot()),
        "blocks": live_blocks(pool.snapshot()),
        "awake": [current(), outcome(take, 600 * MIB)],
    }
    saved = weights.cpu()
    library.fall_asleep()
    result["asleep"] = [current(), outcome(take, 600 * MIB), contents(outside)]
    torch.cuda.empty_cache()
    library.wake_up()
    result["woken"] = contents(weights.copy_(saved))
    del weights, bias, cache, pool
    torch.cuda.empty_cache()
    return result | {"all is freed": bool(library.is_empty()), "live": current()}


# Processes


def consume(connection):
    start()
    small, large, view = connection.recv()
    seen = [contents(tensor) for tensor in (small, large, view)]
    small.copy_(filled(small.numel(), 11))
    view.copy_(filled(view.numel(), 12))
    torch.cuda.synchronize()
    connection.send([seen, current()])

    connection.recv()
    seen = contents(large)
    del small, large, view
    own = filled(4 * MIB, 13)
    connection.send([seen, own])
    connection.recv()
    del own
    torch.cuda.ipc_collect()


@scenario
def sent_to_another_process():
    context = torch.multiprocessing.get_context("spawn")
    connection, childs_end = context.Pipe()
    child = context.Process(target=consume, args=(childs_end,), daemon=True)
    child.start()
    childs_end.close()

    neighbours = [filled(1000, 1), filled(2 * MIB, 2)]
    small, large = filled(1000, 3), filled(44 * MIB, 4)
    connection.send([small, large, large[MIB : 43 * MIB]])
    result = {"child saw": connection.recv()}
    result["written"] = [contents(t) for t in (small, large[:MIB], large[MIB : 43 * MIB], *neighbours)]

    # The child still has these, so their memory must not be used again.
    del small, large
    result["while lent"] = current()
    torch.cuda.empty_cache()
    contents(filled(44 * MIB, 9))
    connection.send(None)
    result["child still sees"], received = connection.recv()
    result["received"] = contents(received)
    del received
    connection.send(None)
    child.join()

    torch.cuda.ipc_collect()
    result |= {"exit code": child.exitcode, "collected": current()}
    del neighbours
    return result | {"emptied": emptied()}


# Running them


def import_torch():
    global torch
    import torch


def start():
    import_torch()
    exec(os.environ.get("SCENARIO_SETUP", ""), {"torch": torch})


def run(name):
    start()
    return SCENARIOS[name]()


def run_forked(name):
    context = multiprocessing.get_context("fork")
    connection, childs_end = context.Pipe(duplex=False)
    child = context.Process(target=lambda: childs_end.send(run(name)), name=name)
    child.start()
    childs_end.close()
    result = None
    with contextlib.suppress(EOFError):
        result = connection.recv()
    child.join()
    return result, child.exitcode


def main(names):
    if not names or not set(names) <= set(SCENARIOS):
        sys.exit(f"usage: scenarios.py NAME...\nnames: {' '.join(SCENARIOS)}")
    if len(names) == 1:
        print(json.dumps(run(names[0])))
        return
    import_torch()
    # Optimizers, the profiler and the history import this on first use, which takes seconds.
    importlib.import_module("torch._dynamo")
    # Otherwise each child's first collection would copy all of PyTorch's objects.
    gc.freeze()
    results = {name: run_forked(name) for name in names}
    print(json.dumps({name: {"exit code": code} if code else result for name, (result, code) in results.items()}))
    if failed := [name for name, (_, code) in results.items() if code]:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
