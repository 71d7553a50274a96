"""Each test here runs twice with the same code: on CUDA in `make test-gpu`, and on the CPU in `make test-slow`."""

import pytest
import torch

DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="session", params=DEVICES)
def device(request, offline):
    if request.param == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, which only `make test-gpu` lets the tests see")
    return torch.device("cuda", 0)
