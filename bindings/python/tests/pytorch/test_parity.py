"""On the CUDA test doubles, real PyTorch gives the same with our subclass as with its own allocator."""

import json
import os
import subprocess
import sys

import pytest
import scenarios
from support import needs_pytorch, on_doubles

pytestmark = needs_pytorch

INSTALL = """
import warnings, highwater
with warnings.catch_warnings(action="error"):
    highwater.torch.install()
assert torch.cuda.get_allocator_backend() == "highwater"
"""

# Where PyTorch's own allocator serves a stream, it sees that a recorded stream has finished only when it next
# allocates itself. These scenarios look after an allocation on the default stream, which is now ours.
LATE = {
    "per_thread_streams": lambda result: [result["from"]],
    "green_context_streams": lambda result: [result["from"]],
    "external_streams": lambda result: [result[0][0], result[3][0]],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    def start(setup):
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("inductor"))}
        environment = os.environ | on_doubles() | cache | {"SCENARIO_SETUP": setup}
        command = [sys.executable, scenarios.__file__, *scenarios.SCENARIOS]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)

    runs = [start(""), start(INSTALL)]
    return [json.loads(run.communicate(timeout=900)[0]) for run in runs]


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_a_scenario_gives_what_pytorchs_own_allocator_gives(results, name):
    own, ours = (result[name] for result in results)
    assert not (isinstance(own, dict) and own.keys() == {"exit code"})
    for loan in LATE[name](own) if name in LATE else []:
        for figure, late in (("active", 1), ("active_bytes", 4 << 20), ("requested_bytes", 4 << 20)):
            loan["settled"][figure] += late
    assert ours == own
