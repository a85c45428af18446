import os

# Ranks that share a GPU need a queue each, and CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import bridge
import pytest
from hypothesis import HealthCheck, settings
from ranks import EVERY, arrange
from support import has_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        (pytest.fail if "SAMEBITS_REQUIRE_GPU" in os.environ else pytest.skip)("there is no GPU")


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return request.param


@pytest.fixture(params=[*bridge.instruction_sets(), GPU])
def target(request):
    """A device, and for the CPU each of its instruction sets in turn."""
    if request.param == "cuda":
        yield "cuda"
        return
    bridge.force_instruction_set(request.param)
    yield "cpu"
    bridge.force_instruction_set("")


@pytest.fixture(scope="module", params=EVERY)
def ranks(request):
    """Four of them, in each arrangement in turn."""
    with arrange(request.param, 4) as arranged:
        yield arranged
