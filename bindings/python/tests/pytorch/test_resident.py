"""PyTorch's CPU tensors take about the RAM under `highwater run` that they take on glibc."""

import pytest
from support import assert_resident_as_on_glibc, needs_pytorch

pytestmark = needs_pytorch


@pytest.mark.parametrize("pattern", ["peak", "asleep", "empty", "sparse", "tiny", "fork"])
def test_resident_memory_is_as_on_glibc(pattern):
    assert_resident_as_on_glibc(pattern, "torch")
