"""What the real PyTorch prints and exports, beside snapshots and well-formed traces."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
from torch.profiler import profile


def test_the_cpu_allocators_message_is_read_from_standard_input(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import torch\ntorch.empty(1 << 58, dtype=torch.uint8)\n")
    log = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False).stderr
    report = subprocess.check_output([os.environ["HIGHWATER"], "explain", "-"], input=log, text=True)
    assert report.startswith("The CPU ran out of memory.")
    assert "256.0 PiB at" in report
    assert "job.py:2" in report


def test_a_file_name_with_quotes_is_read(explain, tmp_path):
    script = tmp_path / 'made by "gen".py'
    script.write_text("import torch\nx = torch.ones(1 << 20)\n")
    with profile(profile_memory=True, with_stack=True) as profiler:
        runpy.run_path(str(script))
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert explain(tmp_path / "trace.json")[0]["peak_requested_bytes"] == 4 << 20


def test_the_plot_is_read_as_its_snapshot(explain, tmp_path):
    event = {"action": "alloc", "addr": 0, "size": 4096, "stream": 0, "frames": []}
    (tmp_path / "plot.html").write_text(torch.cuda._memory_viz.trace_plot({"segments": [], "device_traces": [[event]]}))
    assert explain(tmp_path / "plot.html")[0]["peak_requested_bytes"] == 4096


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["timeline.json", "timeline.raw.json.gz"])
def test_a_timeline_is_refused_by_name(tmp_path, name):
    with profile(profile_memory=True, with_stack=True, record_shapes=True) as profiler:
        torch.ones(1 << 20) + 1
    profiler.export_memory_timeline(str(tmp_path / name), device="cpu")
    command = [os.environ["HIGHWATER"], "explain", tmp_path / name]
    assert "export_chrome_trace" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
