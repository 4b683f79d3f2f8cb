"""Unchanged training scripts give the same bits on our CPU pool as on PyTorch's allocator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import needs_pytorch

pytestmark = needs_pytorch

JOBS = Path(__file__).parents[4] / "benchmarks/training/jobs.py"

# Runs the script, and then prints the figures of any pool.
OBSERVED = """
import json, runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
print(json.dumps(sys.modules["highwater"].device("cpu").memory_stats() if "highwater" in sys.modules else None))
"""


@pytest.mark.parametrize(("job", "steps"), [("fine-tune", 3), ("generate", 2), ("resnet", 4)])
def test_results_are_equal_bit_for_bit_also_under_a_tight_limit(job, steps, tmp_path):
    (tmp_path / "observed.py").write_text(OBSERVED)

    def run(*launcher):
        command = [sys.executable, *launcher, "observed.py", JOBS, job, str(steps)]
        output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=600).stdout
        report, stats = map(json.loads, output.splitlines()[-2:])
        return report["results"], stats

    expected, stats = run()
    assert (len(set(expected)), stats) == (steps, None)

    pooled = ["-m", "highwater", "run", "--device", "cpu"]
    results, stats = run(*pooled)
    assert results == expected
    assert stats["peak_allocated_bytes"] > 50 << 20

    limit = int(1.05 * stats["peak_allocated_bytes"])
    results, stats = run(*pooled, "--limit", str(limit))
    assert results == expected
    assert stats["peak_reserved_bytes"] <= limit
    assert stats["pages_moved"] > 0
