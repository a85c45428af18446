"""These tests run real engines, which `make test-integrations` installs."""

import os
from unittest import mock

import pytest
import torch

# Engines would otherwise report their usage, and look for an address other than loopback.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
os.environ.pop("SAMEBITS_SHARDS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles the engine again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if "SAMEBITS_REQUIRE_GPU" in os.environ else pytest.skip)("there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def restored_environment():
    """A trainer leaves its settings there, for every later process to find."""
    with mock.patch.dict(os.environ):
        yield
