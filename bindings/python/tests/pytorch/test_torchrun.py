"""`highwater run` around and under the real `torchrun`, with gloo on the loopback interface."""

import os
import re
import subprocess
import sysconfig

import pytest
from support import TORCHRUN, needs_pytorch

pytestmark = needs_pytorch

SCRIPTS = sysconfig.get_path("scripts")
RUN = ["highwater", "run", "--device", "cpu", "--limit", "64MiB", "--explain", "page.html"]

TRAIN = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
kept = torch.ones((dist.get_rank() + 1) * (8 << 20), dtype=torch.uint8)
total = sum(torch.utils.data.DataLoader([1, 2], num_workers=1))
dist.all_reduce(total)
try:
    torch.ones(128 << 20, dtype=torch.uint8)
except RuntimeError:
    print(f"limited, with {total.item()}\\n", end="")
dist.destroy_process_group()
"""

LOAD = """
import torch

if __name__ == "__main__":
    kept = torch.ones(8 << 20, dtype=torch.uint8)
    print(sum(torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context="spawn")).item())
"""


def finish(command, source, folder):
    (folder / "train.py").write_text(source)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PATH": SCRIPTS + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(
        [*command, "train.py"], cwd=folder, env=environment, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    peaks = re.findall(r"^highwater: (.*) peaked at (\d+)", done.stderr, re.MULTILINE)
    return done.stdout, sorted(peaks), sorted(page.name for page in folder.glob("*.html"))


@pytest.mark.parametrize("command", [[*RUN, *TORCHRUN], [*TORCHRUN, "-m", *RUN]], ids=["around", "under"])
def test_each_rank_has_its_own_limit_line_and_page(command, tmp_path):
    output, peaks, pages = finish(command, TRAIN, tmp_path)
    assert output == "limited, with 6\n" * 2
    assert peaks == [("rank 0: cpu", "8"), ("rank 1: cpu", "16")]
    assert pages == ["page.rank0.html", "page.rank1.html"]


def test_a_spawned_data_loader_worker_leaves_no_line_or_page(tmp_path):
    assert finish(RUN, LOAD, tmp_path) == ("3\n", [("cpu", "8")], ["page.html"])
