"""Traces that the real profiler writes."""

import inspect
import subprocess
import sys
from pathlib import Path

import leaky_eval
import pytest
import torch
from torch.profiler import profile, record_function


def own_peak(profiler):
    """PyTorch's figure, from its events in memory and not from the file."""
    pending, totals = list(profiler.profiler.kineto_results.experimental_event_tree()), []
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == torch._C._profiler._EventType.Allocation:
            totals.append(event.extra_fields.total_allocated)
    return max(totals)


def site_of(function):
    return f"{Path(inspect.getfile(function)).name}:{function.__code__.co_firstlineno}"


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_training_has_pytorchs_own_peak_and_is_steady(explain, tmp_path, name):
    with profile(profile_memory=True, with_stack=True) as profiler:
        model = leaky_eval.build()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(7):
            with record_function("forward pass"):
                loss = leaky_eval.batch_loss(model, torch.randint(1000, (8, 40 + step * 5 % 7)))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    profiler.export_chrome_trace(str(tmp_path / name))
    [cpu] = explain(tmp_path / name)
    assert cpu["peak_requested_bytes"] == own_peak(profiler)
    assert any(holder["site"].endswith(site_of(leaky_eval.batch_loss)) for holder in cpu["holders"][:2])
    assert "forward pass" in [region["name"] for region in cpu["by_annotation"]]
    assert (cpu["steps"], cpu["growing"], cpu["failure"]) == (7, [], None)


def test_a_job_that_runs_out_names_what_grows(explain, tmp_path):
    subprocess.run([sys.executable, leaky_eval.__file__, tmp_path / "oom.json.gz"], check=True)
    [cpu] = explain(tmp_path / "oom.json.gz")
    assert cpu["failure"]["cause"] == "live_bytes"
    assert cpu["is_lower_bound"]
    assert cpu["growing"][0]["site"].rpartition("/")[2] == site_of(leaky_eval.batch_loss)


def test_a_trace_without_memory_and_a_checkpoint_say_what_they_lack(highwater, tmp_path, capfd):
    with profile() as profiler:
        torch.ones(8)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert "profile_memory=True" in highwater("explain", tmp_path / "trace.json")
    for is_zip in (True, False):
        torch.save({"weight": torch.ones(8)}, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
        with pytest.raises(subprocess.CalledProcessError):
            highwater("explain", tmp_path / "model.pt")
        assert "a checkpoint from torch.save" in capfd.readouterr().err
