"""What `highwater fit` says of small PyTorch scripts, whose needs are known."""

import re
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from support import FIT, MIB, explained, finish, needs_pytorch, said, write

pytestmark = [needs_pytorch, pytest.mark.usefixtures("in_own_folder")]

TAKE = """
import sys, torch
def take(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""


def job(text):
    return write("job.py", TAKE + dedent(text))


def test_the_readmes_command_answers_with_no_rust_at_hand():
    root, folder = Path(__file__).parents[4], Path(sys.executable).parent
    command = re.search("^highwater fit [^#\n]*", (root / "README.md").read_text(), re.MULTILINE)[0]
    done = finish("sh", "-c", f"cd '{root}' && {command}", PATH=f"{folder}:/bin")
    assert "train.py fits one RTX 4090" in said(done)
    assert "It had not evaluated the model yet" in said(done)


def test_what_steers_a_script_is_true_where_it_is_cheap_and_else_the_largest():
    script = job("""
        lengths = torch.tensor([3, 5, 2]).cuda()
        mask = torch.arange(5, device="cuda") < lengths[:, None]
        order = torch.empty(3, dtype=torch.long, device="cuda")
        order[:2], order[2:] = lengths.argsort()[:2], lengths.argmax()
        print(mask.nonzero().shape[0], order.tolist(), lengths.repeat_interleave(lengths).unique().tolist())
        scores = torch.randn(1000, 1000, device="cuda")
        print(len(scores[scores > 3]), (scores > 3).sum().item(), len(scores.unique()))
        print(bool(scores.isfinite().all()), bool(scores.sum().isnan()), bool(scores.norm() > 100))
    """)
    done = finish(*FIT, "t4", script)
    assert done.stdout == "10 [2, 0, 1] [2, 3, 5]\n1000000 1000000 1000000\nTrue False False\n"
    assert re.findall(r"(most|size|branch) +\S*job.py:(\d+)", done.stderr) == [("most", "12"), ("branch", "13")]


def test_no_value_goes_stale_unmarked():
    script = job("""
        count, powers, graph = torch.zeros(1, device="cuda"), torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
        bases, norm = torch.tensor([2.0, 3.0]).cuda(), torch.nn.BatchNorm1d(4).cuda()
        print(torch.pow(bases, bases, out=powers).tolist(), (2**bases).tolist(), torch.equal(bases, bases.clone()))
        with torch.cuda.graph(graph):
            count += 1
        count.zero_(), graph.replay(), norm(torch.randn(9999, 4, 99, device="cuda"))
        count.item()
        norm.running_mean.tolist()
    """)
    done = finish(*FIT, "t4", script)
    assert done.stdout == "[4.0, 27.0] [4.0, 8.0] True\n"
    assert re.findall(r"a float +\S*job.py:(\d+)", done.stderr) == ["12", "13"]


def test_a_made_up_value_that_keeps_a_job_from_training_gives_no_verdict():
    script = job("""
        policy = torch.nn.Linear(512, 512).cuda()
        optimizer = torch.optim.Adam(policy.parameters())
        actions = torch.distributions.Categorical(logits=policy(torch.ones(8, 512, device="cuda")))
        if (divergence := actions.log_prob(actions.sample()).mean()).item() < 0.02:
            divergence.backward(), optimizer.step()
    """)
    assert "Its optimizer never took a step" in said(finish(*FIT, "t4", script, status=2))


TRAINS = """
model = torch.nn.Linear(512, 512).cuda()
optimizer = torch.optim.Adam(model.parameters())
def step():
    model(torch.ones(8, 512, device="cuda")).sum().backward(), optimizer.step()
"""


@pytest.mark.parametrize(
    ("then", "status", "words"),
    [
        ("torch.compiler.is_compiling = lambda: True\nstep()\ndel optimizer\nimport gc; gc.collect()", 0, "fits"),
        ("pass", 2, "Its optimizer never took a step"),
        ("model.eval()(torch.ones(512).cuda())", 0, "no answer for training"),
        ("[step() for _ in range(100)], take(20_000)", 1, "does not fit"),
        ("model.weight.requires_grad_(False), [step() for _ in range(9999)]", 0, "1.0 MiB had not been trained yet"),
        (
            "second = torch.optim.SGD([take(1)])\nfor _ in range(50): step(), [take(1).zero_() for _ in range(3000)]\n"
            "take(20_000)",
            1,
            "does not fit",
        ),
    ],
)
def test_a_job_is_not_judged_before_it_has_trained(then, status, words):
    assert words in said(finish(*FIT, "t4", job(TRAINS + then), status=status))


def test_a_shell_goes_on_after_a_run_that_has_settled():
    job(TRAINS + "held = take(int(sys.argv[1]))\nwhile True: step()")
    sweep = write("sweep.sh", f"set -e; for mib in 1 20000; do {sys.executable} job.py $mib | cat; done")
    assert "sweep.sh does not fit one T4" in said(finish(*FIT, "t4", "--steps=3", "sh", sweep, status=1))
    stages = f"{sys.executable} job.py 1 && cat checkpoint"
    assert "An earlier command was stopped" in said(finish(*FIT, "t4", "--steps=3", "sh", "-c", stages, status=2))


def test_no_allocator_is_offered_for_another_processs_tensors():
    script = job("""
        import subprocess
        held = take(8000)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"])
    """)
    report = said(finish(*FIT, "t4", script, status=1))
    assert "the others held 7.8 GiB more" in report
    assert "highwater run" not in report


def test_many_experts_share_their_tokens():
    script = job("""
        chosen = torch.randn(8192, 128, device="cuda").topk(8).indices
        print(len(torch.nn.functional.one_hot(chosen, 128).permute(2, 1, 0)[5].nonzero()))
    """)
    assert finish(*FIT, "t4", script).stdout == "512\n"


def test_a_capture_that_is_too_large_does_not_fit():
    script = job("with torch.cuda.graph(torch.cuda.CUDAGraph()): take(20_000).zero_()")
    assert "does not fit one T4. It needs 5.1 GiB more" in said(finish(*FIT, "t4", script, status=1))


def test_the_scripts_own_random_numbers_are_those_that_it_has_beside_a_card():
    script = job("""
        draws = []
        for device in ("meta", "cuda"):
            torch.manual_seed(1)
            torch.randint(9, (9,), device=device)
            draws.append(torch.rand(3).tolist())
        print(draws[0] == draws[1])
    """)
    assert finish(*FIT, "t4", script).stdout == "True\n"


def test_pytorch_gives_back_its_cache_before_the_card_is_called_full():
    done = finish(*FIT, "2GiB", job("take(1000); take(1200)"))
    assert "once PyTorch has given back its cache" in said(done)


def test_the_allocator_that_makes_the_difference_is_named():
    script = job("take(1000); pin = take(20); large = take(1400)")
    words = said(finish(*FIT, "2GiB", script, status=1))
    assert "It needs 800.0 MiB more" in words
    assert "It fits with PYTORCH_ALLOC_CONF=expandable_segments:True" in words
    assert "it fits under highwater run" in words


def test_the_largest_value_is_printed_and_its_recording_kept():
    script = job("fixed, batch = take(600), take(30 * int(sys.argv[1]))")
    done = finish(*FIT, "2GiB", "--largest", "-o", "best.pickle", script, "{}")
    assert done.stdout == "33\n"
    assert re.findall(r"highwater: (\d+) (fits|does not)", done.stderr)[-2:] == [("34", "does not"), ("33", "fits")]
    assert explained("best.pickle")["devices"][0]["peak_requested_bytes"] == 1590 * MIB


def test_a_value_that_leaves_the_job_no_work_ends_the_search():
    script = job("take(1), take(int(sys.argv[1]) * 100 if int(sys.argv[1]) < 10 else 0)")
    assert "Is its data too short?" in said(finish(*FIT, "t4", "--largest", script, "{}", status=2))


def test_a_peak_that_has_grown_fails_the_baseline_and_its_line_is_named():
    script = job("""
        fixed = take(100)
        grown = take(int(sys.argv[1]))
    """)
    finish(*FIT, "t4", "-o", "base.pickle", script, "100")
    assert "not grown by more than 12%" in said(
        finish(*FIT, "t4", "--baseline=base.pickle", "--max-growth=12%", script, "120")
    )
    done = finish(*FIT, "t4", "--baseline=base.pickle", script, "120", status=1)
    assert re.search(r"\+20.0 MiB +\S*job.py:\d", done.stderr)


@pytest.mark.parametrize(("held_mib", "words"), [(0, "still rising"), (13_000, "memory piles up with each step")])
def test_a_job_that_leaks_is_not_said_to_fit(held_mib, words):
    script = job(f"""
        weights, kept = torch.nn.Parameter(torch.ones(1, device="cuda")), [take({held_mib})]
        optimizer = torch.optim.SGD([weights])
        while True:
            kept.append(torch.empty(2_500, device="cuda"))
            optimizer.step()
    """)
    assert words in said(finish(*FIT, "t4", script, status=2))


def test_no_real_library_is_given_a_handle_of_the_cards():
    script = """
        import ctypes, importlib.util, os, re, subprocess
        library = os.path.dirname(importlib.util.find_spec("torch").origin) + "/lib/libtorch_cuda.so"
        names = re.findall(r" U ((?:cublas|cudnn)\\w+)", subprocess.check_output(["nm", "-Du", library], text=True))
        needs_none = "Descriptor|Desc|Preference|Layout|AlgoConfig|Version|ErrorString|SetConvolution"
        card = ctypes.CDLL("libcuda.so.1")
        print(len(names) > 100, [name for name in names if not re.search(needs_none, name) and not hasattr(card, name)])
    """
    assert finish(*FIT, "t4", write("job.py", script), status=2).stdout == "True []\n"


def test_a_call_that_the_card_lacks_is_named():
    script = job("torch.linalg.qr(torch.ones(9, 9, device='cuda'))")
    assert "called cusolverDnCreate" in said(finish(*FIT, "t4", script, status=2))


def test_pytorch_without_the_package_gets_no_verdict():
    assert "leave out -E and -I" in said(finish(*FIT, "t4", sys.executable, "-I", job("take(1)"), status=2))


def test_a_build_for_the_cpu_is_told_how_to_get_the_other():
    write("fake/torch/__init__.py", "class version:\n cuda = None\n__version__ = '2.16.0+cpu'")
    done = finish(*FIT, "t4", write("fake/job.py", "import torch"), status=2)
    assert "this is 2.16.0+cpu. That build needs no GPU" in said(done)


def test_a_checkpoint_is_loaded_onto_the_card_without_its_size_in_ram():
    script = job("""
        import json, resource, safetensors.torch
        part = lambda start: {"dtype": "BF16", "shape": [1 << 29], "data_offsets": [start << 30, start + 1 << 30]}
        with open("model.safetensors", "wb") as file:
            file.write((4096).to_bytes(8, "little"))
            file.write(json.dumps({it: part(it) for it in range(6)}).encode().ljust(4096))
            file.truncate(8 + 4096 + (6 << 30))
        weights = [it.to("cuda", torch.float16) for it in safetensors.torch.load_file("model.safetensors").values()]
        print(resource.getrusage(0).ru_maxrss)
    """)
    done = finish(*FIT, "t4", script)
    assert "6.0 GiB of tensors" in said(done)
    assert int(done.stdout) < 2 << 20
