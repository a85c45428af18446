import os
from pathlib import Path

# Ranks that share a GPU need a queue each, and CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import bridge
import pytest
from hypothesis import HealthCheck, settings
from ranks import EVERY, arrange
from support import MODEL, has_gpu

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Starting a process on a GPU is slow, and a GPU has queues for only so many. So under xdist
    tests that share their ranks' processes share a worker, and so do those of the command."""
    for item in items:
        if item.get_closest_marker("processes") and "ranks" in item.callspec.params:
            item.add_marker(
                pytest.mark.xdist_group(f"{item.path.stem}-{item.callspec.params['ranks']}")
            )
        elif item.path.stem in ("test_check", "test_reduce_norm_command", "test_run"):
            item.add_marker(pytest.mark.xdist_group("command"))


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
    assert bridge.instruction_set() == request.param
    yield "cpu"
    bridge.force_instruction_set("")


@pytest.fixture(scope="session")
def model_folder():
    """SmolLM2-135M-Instruct."""
    if path := os.environ.get("SAMEBITS_TEST_MODEL"):
        return Path(path) if Path(path).is_dir() else Path(path).parent
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{MODEL} cannot be downloaded: {error}"
        )


@pytest.fixture(scope="module", params=EVERY)
def ranks(request):
    """Four of them, in each arrangement in turn."""
    with arrange(request.param, 4) as arranged:
        yield arranged
