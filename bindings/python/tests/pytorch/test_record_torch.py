"""`highwater record` on PyTorch alone, so that it runs on every release. CUDA is the test double."""

import re
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from support import HIGHWATER, MIB, explained, finish, needs_pytorch, one_card, said, write

pytestmark = [needs_pytorch, pytest.mark.usefixtures("in_own_folder")]

VERBS = pytest.mark.parametrize("verb", ["record", "run"])


def recorded(source, *options, verb="record", status=0, **variables):
    command = [*HIGHWATER, verb, *options, "-o", "job.pickle", write("job.py", source)]
    done = finish(*command, status=status, **one_card() | variables)
    has_pool = tuple(map(int, version("torch").split(".")[:2])) >= (2, 11)
    assert ("are only recorded" in done.stderr) == (verb == "run" and not has_pool), done.stderr
    return done, explained("job.pickle")["devices"][0]


def line_of(site):
    return int(site.rpartition(":")[2])


LEAKS = """
    import sys, torch
    from torch import nn
    device = sys.argv[1]
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def fails(x):
        hidden = x.repeat(1, 8)
        raise ValueError
    class Meter:
        def __init__(self):
            self.seen = {}
    def main():
        outputs, views, errors, meter, total, text = [], [], [], Meter(), 0, torch.ones(1, 512, device=device)
        for step in range(16):
            x = torch.ones(512, 64, device=device)
            y = model(x)
            y.sum().backward()
            outputs.append(y.detach() + 1)
            views.append((y.detach() + 2)[0])
            meter.seen[step] = y.detach() + 3
            total = total + (x.repeat(1, 8) * model[0].bias).sum()
            text = torch.cat([text, y.detach()])
            try:
                fails(x)
            except ValueError as error:
                errors.append(error)
            optimizer.step()
            optimizer.zero_grad()
    main()
"""


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_leak_is_told_apart_by_what_keeps_it(device):
    finish(*HIGHWATER, "record", "-o", "job.pickle", write("job.py", LEAKS), device, **one_card())
    growing = explained("job.pickle")["devices"][0]["growing"]
    found = {
        line_of(it["site"]): (it["keeper"]["name"].removesuffix(" in main() of job.py"), it["keeper"]["keeping"])
        for it in growing
    }
    assert found == {
        8: ("errors[…]", "exception"),
        16: ("errors[…]", "exception"),
        19: ("outputs[…]", "tensor"),
        20: ("views[…]", "view"),
        21: ("meter.seen[…]", "tensor"),
        22: ("total", "graph"),
        23: ("text", "tensor"),
    }


def test_a_deque_that_is_filling_is_not_said_to_lack_a_bound():
    source = """
        import collections, torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        replay = collections.deque(maxlen=1000)
        for _ in range(40):
            replay.append((torch.ones(1 << 18), 0))
            optimizer.step()
    """
    done = finish(*HIGHWATER, "record", "--device=cpu", write("job.py", source))
    assert "unless their deque is full first" in said(done)
    assert "stops growing at its maxlen" in said(done)


@VERBS
def test_the_backward_pass_has_its_operator_and_its_forward_line(verb):
    source = """
        import torch
        weights = torch.ones(64 << 20, device="cuda", requires_grad=True)
        doubled = weights * 2
        corner = doubled[:16]
        corner.sum().backward()
    """
    _, device = recorded(source, verb=verb)
    through = {line_of(it["site"]): [via["name"] for via in it["via"]] for it in device["holders"] if it["bytes"] > MIB}
    assert through == {3: [], 4: ["MulBackward0"], 5: ["SliceBackward0"]}


@VERBS
def test_the_tensors_of_a_graph_count_and_the_statistics_work(verb):
    source = """
        import torch
        small = torch.empty(4 << 20, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            large = torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    """
    done, device = recorded(source, verb=verb)
    assert [device["peak_requested_bytes"], device["recorded_peak_reserved_bytes"]] == [
        int(it) for it in done.stdout.split()
    ]
    assert device["peak_requested_bytes"] >> 20 == 604
    unrecorded = finish(*HIGHWATER, verb, "job.py", **one_card())
    assert all(
        re.search("peaked at 604.0 MiB", log.splitlines()[-1] if "in use" in log else log)
        for log in (done.stderr, unrecorded.stderr)
    )


@VERBS
def test_a_limit_is_kept_and_told_to_libraries_and_the_failure_names_its_keeper(verb):
    source = """
        import torch
        def main():
            batches = [torch.empty(200 << 20, dtype=torch.uint8, device="cuda")]
            print(*(figure >> 20 for figure in torch.cuda.mem_get_info()), torch._C._cuda_hasPrimaryContext(1))
            while True:
                batches.append(torch.empty(200 << 20, dtype=torch.uint8, device="cuda"))
        main()
    """
    done, device = recorded(
        source, "--limit", "1GiB", verb=verb, status=1, HIGHWATER_DOUBLE_CUDA="8192,8192", LOCAL_RANK="0"
    )
    assert (done.stdout, "OutOfMemoryError" in done.stderr) == ("824 1024 False\n", True)
    failure = device["failure"]
    assert (failure["cause"], failure["is_final"], line_of(failure["site"])) == ("limit", True, 7)
    assert (failure["keepers"][0]["name"], failure["keepers"][0]["bytes"]) == (
        "batches[…] in main() of job.py",
        1000 * MIB,
    )


def test_fragmentation_is_told_from_a_full_card():
    source = """
        import torch
        def take(mib):
            return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        take(7000)
        pieces = [take(100) for _ in range(70)]
        del pieces[::2]
        take(2000)
    """
    _, device = recorded(source, status=1)
    assert (device["failure"]["cause"], "expandable_segments" in device["advice"][0]) == ("fragmentation", True)


def test_a_limit_on_the_cpu_raises_pytorchs_own_error():
    source = "import torch; kept = torch.ones(1 << 20); torch.ones(1 << 28)"
    done, device = recorded(source, "--device", "cpu", "--limit", "64MiB", status=1)
    assert "you tried to allocate 1073741824 bytes" in done.stderr
    assert (device["failure"]["cause"], device["failure"]["live_bytes"]) == ("limit", 4 * MIB)


def test_run_with_no_compiler_says_so_and_records(tmp_path):
    source = "import torch; kept = torch.ones(1 << 20, device='cuda'); print(torch.cuda.max_memory_allocated())"
    done = finish(
        *HIGHWATER, "run", write("job.py", source), CXX="no-such-compiler", XDG_CACHE_HOME=str(tmp_path), **one_card()
    )
    assert done.stdout == f"{4 * MIB}\n"
    assert re.search(r"are only recorded: .*peaked at 4\.0 MiB", done.stderr, re.DOTALL)


def test_the_jobs_own_history_and_profiler_work_and_pytorchs_tools_read_our_file():
    source = """
        import torch
        torch.cuda.memory._record_memory_history()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
            kept = [torch.empty(1 << 20, device=device) for device in ("cuda", "cpu")]
        history = torch.cuda.memory._snapshot()["device_traces"][0]
        print(sum(it.cpu_memory_usage for it in profiler.key_averages()) >> 20, len(history) > 0)
        del kept
    """
    assert recorded(source)[0].stdout == "4 True\n"
    read = """
        import pickle
        from torch.cuda import _memory_viz as viz
        snapshot = pickle.load(open("job.pickle", "rb"))
        print(len(viz.trace_plot(snapshot)) > 0, viz.trace(snapshot))
    """
    assert re.search(r"^True .*4\.0MiB", finish(sys.executable, write("read.py", read)).stdout, re.DOTALL)


def test_a_job_whose_worker_leaks_is_not_steady():
    source = """
        import time, torch
        class Pictures(torch.utils.data.Dataset):
            cache = []
            def __len__(self):
                return 100
            def __getitem__(self, index):
                self.cache.append(bytearray(b"x") * (4 << 20))
                time.sleep(0.01)
                return torch.ones(8)
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(Pictures(), num_workers=1, multiprocessing_context="fork"):
            model(batch).sum().backward()
            optimizer.step()
    """
    done, device = recorded(source)
    assert (device["trend"], "its largest child at" in " ".join(done.stderr.split())) == ("unknown", True)


def test_a_sum_of_losses_is_named_though_it_keeps_no_tensors_and_each_model_of_a_sweep_has_its_kinds():
    source = """
        import torch
        running = 0
        for width in (8, 8, 8, 1024):
            model = torch.nn.Linear(width, width, bias=False)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(25):
                loss = model(torch.ones(1, width)).sum()
                loss.backward()
                optimizer.step()
                running += loss
        del model, optimizer
    """
    done, device = recorded(source)
    assert re.search("running in job.py keeps (an|the) autograd graph", " ".join(done.stderr.split()))
    assert {it["name"]: it["bytes"] >> 20 for it in device["by_kind"]}["optimizer state"] == 8


def test_looking_at_tensors_spoils_no_trace_and_no_gradient():
    source = """
        import torch
        from torch import nn
        bystander = nn.Linear(3, 3)
        traced = torch.jit._trace.trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4))
        print(len(str(traced.inlined_graph)))
        leaf = torch.ones(3, dtype=torch.cfloat, requires_grad=True)
        base = leaf * 1
        view = torch.view_as_real(base)
        base.mul_(2)
        with torch.inference_mode():
            nn.Sequential(nn.Linear(2, 2), nn.Tanh())(torch.ones(2))
        (view * torch.ones(3, 2, requires_grad=True)).sum().backward()
        print(leaf.grad)
    """
    assert recorded(source)[0].stdout == finish(sys.executable, "job.py", **one_card()).stdout


def test_a_compiled_optimizer_step_stays_one_graph():
    source = """
        import torch
        weights = torch.ones(4, requires_grad=True)
        optimizer, weights.grad = torch.optim.SGD([weights], 0.5), torch.ones(4)
        graphs = torch._dynamo.explain(lambda: optimizer.step())()
        print(graphs.graph_count, graphs.graph_break_count, weights.tolist())
    """
    assert recorded(source)[0].stdout == finish(sys.executable, "job.py", **one_card()).stdout


@pytest.mark.skipif(find_spec("IPython") is None, reason="needs IPython")
def test_a_notebook_shows_the_page_under_the_cell_and_names_its_outputs():
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        def show(data, **_):
            print(data["text/plain"], data["text/html"][:7], "Flame graph" in data["text/html"])
        shell.display_pub.publish = show
        shell.displayhook.write_format_data = lambda *_, **__: None
        def run(cell):
            return shell.run_cell(cell, store_history=True).success
        run("import torch; early = torch.empty(100 << 20, dtype=torch.uint8, device='cuda')")
        run("%load_ext highwater")
        run("torch.empty(6000 << 20, dtype=torch.uint8, device='cuda')")
        print(run("%%highwater\\ntorch.empty(3000 << 20, dtype=torch.uint8, device='cuda')"))
    """
    output = finish(sys.executable, write("job.py", source), IPYTHONDIR="ipython", **one_card()).stdout
    assert re.search(
        r"at cell In\[4\]:1.*Kept by +Out\[3\] in the notebook, 5\.9 GiB"
        r".*100\.0 MiB .*before the recording.*<iframe True\n.*False\n$",
        output,
        re.DOTALL,
    ), output


def test_a_gradient_that_is_a_lazy_clone_stays_one():
    script = """
        import torch
        weights, gradient = torch.nn.Parameter(torch.ones(1 << 20)), torch.ones(1 << 20)
        weights.grad = gradient._lazy_clone()
        torch.optim.SGD([weights], lr=0.1).step()
        print(torch._C._is_cow_tensor(weights.grad))
    """
    assert finish(*HIGHWATER, "record", write("job.py", script)).stdout == "True\n"


def test_paused_memory_is_no_part_of_the_peak():
    script = """
        import torch, highwater
        with highwater.torch.tagged("weights", pausable=True):
            weights = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
        highwater.torch.pool().pause("weights", keep_contents=False)
        torch.empty(210 << 20, dtype=torch.uint8, device="cuda")
        highwater.torch.pool().resume("weights")
        torch.empty(20 << 20, dtype=torch.uint8, device="cuda")
    """
    finish(*HIGHWATER, "run", "--limit", "256MiB", "-o", "job.pickle", write("job.py", script), **one_card())
    assert explained("job.pickle")["devices"][0]["peak_requested_bytes"] == 220 << 20
