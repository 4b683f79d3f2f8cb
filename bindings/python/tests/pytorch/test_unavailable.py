"""Where our subclass cannot be had, `install` says why, and PyTorch keeps its own allocator."""

import os

import pytest
import scenarios
from scenarios import take
from support import MIB

import highwater

torch = scenarios.torch = pytest.importorskip("torch")


def assert_refused(device, reason):
    with pytest.raises(highwater.Error, match=reason):
        highwater.torch.install(device=device, limit="2MiB")
    assert not torch.cuda.is_initialized()
    _tensor = take(4 * MIB, device)
    assert torch.cuda.get_allocator_backend() == "native"
    assert torch.cuda.max_memory_allocated() == (4 * MIB if device == "cuda" else 0)


@pytest.mark.forked
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(("compiler", "reason"), [("/nonexistent", "install g"), ("false", "could not compile")])
def test_without_a_compiler(tmp_path, device, compiler, reason):
    os.environ.update(CXX=compiler, XDG_CACHE_HOME=str(tmp_path))
    assert_refused(device, reason)


@pytest.mark.forked
@pytest.mark.parametrize(("device", "release"), [("cuda", "2.10.0"), ("cuda", "2.99.0"), ("cpu", "2.3.1")])
def test_on_another_release(device, release):
    torch.__version__ = release
    assert_refused(device, f"this is {release}")
