"""`highwater run` around and under the real `torchrun`, with gloo on the loopback interface."""

import os
import re
import subprocess
import sysconfig

import pytest

SCRIPTS = sysconfig.get_path("scripts")
RUN = ["highwater", "run", "--device", "cpu", "--limit", "64MiB", "--explain", "page.html"]
RANKS = [
    "--nproc-per-node",
    "2",
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
]
TORCHRUN = ["python", "-m", "torch.distributed.run", *RANKS]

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


@pytest.mark.parametrize("command", [[*RUN, *TORCHRUN], [*TORCHRUN, "-m", *RUN]], ids=["around", "under"])
def test_each_rank_has_its_own_limit_line_and_page(command, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PATH": SCRIPTS + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(
        [*command, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180
    )
    assert (done.returncode, done.stdout) == (0, "limited, with 6\n" * 2), done.stderr
    peaks = re.findall(r"^highwater: (.*) peaked at (\d+)", done.stderr, re.MULTILINE)
    assert sorted(peaks) == [("rank 0: cpu", "8"), ("rank 1: cpu", "16")]
    assert sorted(page.name for page in tmp_path.glob("*.html")) == ["page.rank0.html", "page.rank1.html"]
