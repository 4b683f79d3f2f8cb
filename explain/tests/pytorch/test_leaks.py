"""The verdict on leaks, scored on the recordings of `leak_jobs.py`. Run it with `-s` to see the score."""

import ast
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import leak_jobs
import pytest

SOURCE = Path(leak_jobs.__file__)
FUNCTIONS = [node for node in ast.walk(ast.parse(SOURCE.read_text())) if isinstance(node, ast.FunctionDef)]
# These end within their first step, so "Steady" would be false too.
WITHOUT_STEPS = ("one_step", "one_forward_pass", "one_update", "layers_called")

pytestmark = pytest.mark.skipif("HIGHWATER_TEST_DOUBLES" not in os.environ, reason="needs the test doubles")


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory, explain):
    """For each job and kind of recording."""
    folder, doubles = tmp_path_factory.mktemp("recordings"), os.environ["HIGHWATER_TEST_DOUBLES"]
    on_double = {
        "LD_LIBRARY_PATH": doubles,
        "LD_PRELOAD": f"{doubles}/libcudart_double.so",
        "HIGHWATER_DOUBLE_CUDA": "8192",
    }
    recorders = [
        subprocess.Popen([sys.executable, SOURCE, folder, device], env=os.environ | variables)
        for device, variables in [("cuda", on_double), ("cpu", {})]
    ]
    assert [recorder.wait() for recorder in recorders] == [0, 0]
    return {(path.stem, path.suffix[1:]): explain(path)[0] for path in sorted(folder.iterdir())}


def leaks_from(job):
    return leak_jobs.JOBS[job][1]


def is_named(job, device):
    """Whether the largest growth is put down to a line of the function that makes the leaked buffers."""
    file, _, line = device["growing"][0]["site"].rpartition(":") if device["growing"] else ("", "", "")
    makers = [function for function in FUNCTIONS if function.name in leaks_from(job)]
    first_line = lambda function: min(node.lineno for node in [function, *function.decorator_list])  # noqa: E731
    return file.endswith(SOURCE.name) and any(first_line(it) <= int(line) <= it.end_lineno for it in makers)


def test_no_verdict_is_false(verdicts):
    def is_false(job, trend):
        if trend == "steady":
            return leaks_from(job) or job.startswith(WITHOUT_STEPS)
        return trend == "growing" and not leaks_from(job)

    assert len(verdicts) == 5 * len(leak_jobs.JOBS)
    assert [(job, kind) for (job, kind), device in verdicts.items() if is_false(job, device["trend"])] == []


def test_nine_leaks_in_ten_are_named_by_line_where_there_are_stacks(verdicts):
    leaks = {(job, kind): it for (job, kind), it in verdicts.items() if leaks_from(job) and "bare" not in kind}
    missed = [(job, kind) for (job, kind), device in leaks.items() if not is_named(job, device)]
    assert len(missed) <= len(leaks) / 10, missed


def test_most_jobs_with_steps_and_no_leak_are_called_steady(verdicts):
    def truth(job):
        return "leaks" if leaks_from(job) else "no steps" if job.startswith(WITHOUT_STEPS) else "steady"

    score = Counter((truth(job), "bare" in kind, device["trend"]) for (job, kind), device in verdicts.items())
    print(*sorted(score.items()), sep="\n")
    assert score["steady", False, "steady"] >= 4 * score["steady", False, "unknown"]
