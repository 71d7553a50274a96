"""Workarounds keep running, and what cannot be done correctly is refused."""

import subprocess
import sys

import pytest

from tests.support.data import tags, texts
from tests.support.jobs import HOST

SWIFT = HOST == "swift"


def test_workarounds_keep_running_with_one_line(train, tmp_path):
    workarounds = {"streaming": True, "lazy_tokenize": True}
    if not SWIFT:
        workarounds |= {
            "buffer_size": 8,
            "preprocessing_num_workers": 64,
            "dispatch_batches": False,
            "dataset_shards": 8,
        }
    run = train(texts(tmp_path, "a", 10), validation=0.2, batch=4, settings=workarounds)
    assert sorted(run.tags() + run.tags("eval")[:2]) == tags("a", 10)
    (line,) = [line for line in run.log.splitlines() if "No longer needed" in line]
    assert all(name in line for name in workarounds)


def test_a_streamed_hub_dataset_is_not_downloaded(attempt, tmp_path):
    data = "example/pictures" if SWIFT else texts(tmp_path, "a", 1)
    run = attempt(data, entries={"hf_hub_url": "example/pictures"}, settings={"streaming": True})
    assert run.status
    assert "would download all of it" in run.log


@pytest.mark.parametrize(
    "settings",
    [{"truncation_strategy": "split"}, {"task_type": "generative_reranker"}]
    if SWIFT
    else [{"stage": "pt"}, {"stage": "ppo"}, {"tokenized_path": "x"}],
    ids=str,
)
def test_refusals_give_the_reason(attempt, tmp_path, settings):
    run = attempt(texts(tmp_path, "a", 1), settings=settings)
    assert run.status
    assert "vlm-stream cannot run with" in run.log.splitlines()[-1]
    assert next(iter(settings)) in run.log.splitlines()[-1]


def test_a_misspelt_option_names_the_nearest(attempt, tmp_path):
    run = attempt(texts(tmp_path, "a", 1), options={"overflo": "fit"})
    assert run.status
    assert "did you mean vlm_stream_overflow?" in run.log.lower()


def test_figures_reach_the_trainers_loggers(train, tmp_path):
    run = train(texts(tmp_path, "a", 3), workers=0)
    assert all(
        len(run.logged(f"data_{name}")) == 3 for name in ["wait_s", "workers", "memory_gib", "fitted", "skipped"]
    )
    assert min(run.logged("data_workers")) >= 1


def test_installed_but_not_asked_for_it_imports_nothing_else(tmp_path):
    script = "import sys; print(*(name for name in sys.modules if name.startswith(('vlm', 'numpy', 'PIL'))))"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).split()
    hooks = [f"vlm_data_plugin.hosts.{name}" for name in ("import_hook", "llamafactory.hook", "swift.hook")]
    assert set(hooks) <= set(loaded)
    assert all(any(hook.startswith(name) for hook in hooks) for name in loaded)
