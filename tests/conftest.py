import itertools
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cache import cached_models
from tests.support.jobs import HOST, Job
from tests.support.warm import run_warm
from vlm_data_plugin.media import kernels

collect_ignore = [host for host in ("llamafactory", "swift") if host != HOST] + ["integrations"]
if HOST is None:
    collect_ignore += ["hosts", "gpu"]
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--without-kernels", action="store_true", help="as if the package was installed with no compiler")


def pytest_configure(config):
    if config.getoption("without_kernels"):
        os.environ["PROBE_KERNELS"] = "0"  # for the hosts that the tests start
        kernels.compiled = lambda: None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if HOST == "swift" and item.get_closest_marker("slow_in_swift"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory, request):
    cache = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=cache, MODELSCOPE_CACHE=cache, VLM_STREAM_CACHE_DIR=cache)
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    # A process cannot change its mind about CUDA, so only a session of GPU tests alone may see it.
    if not all(item.get_closest_marker("gpu") for item in request.session.items):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def models():
    return cached_models()


@pytest.fixture
def job(models, tmp_path):
    """Makes jobs, each with an output folder of its own."""
    numbers = itertools.count()

    def make(*datasets, **fields):
        return Job(models, fields.pop("out", None) or tmp_path / f"run{next(numbers)}", list(datasets), **fields)

    return make


@pytest.fixture
def attempt(job):
    """Runs a job in the real host, whether or not it succeeds."""

    def run(*datasets, command_line=False, **fields):
        made = job(*datasets, **fields)
        return made.run() if command_line or made.zero or made.fsdp else run_warm(made)

    return run


@pytest.fixture
def train(attempt):
    return lambda *datasets, **fields: attempt(*datasets, **fields).ok()
