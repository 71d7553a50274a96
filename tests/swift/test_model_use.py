"""Which templates get workers, and which the command-line tools can serve."""

import sys

import pytest

from tests.support.data import chat, photo, tags, write
from tests.support.jobs import IS_SWIFT_3
from tests.support.warm import run_tool
from vlm_data_plugin.hosts.swift.templates import Need, need_of

if IS_SWIFT_3:
    from swift.llm import TEMPLATE_MAPPING
else:
    from swift.template import TEMPLATE_MAPPING

OWN_TEMPLATE = """
from copy import deepcopy
from {module} import TEMPLATE_MAPPING, register_template

meta = deepcopy(TEMPLATE_MAPPING["qwen2_5_vl"])

class Own(meta.template_cls):
    {body}

meta.template_type, meta.template_cls = "own", Own
register_template(meta)
"""


def need(template_class):
    return need_of(object.__new__(template_class))  # most processors come as remote code


def templates_that_need(wanted):
    return {name for name, meta in TEMPLATE_MAPPING.items() if need(meta.template_cls) is wanted}


@pytest.fixture
def data(tmp_path):
    rows = [chat(tag, images=[photo(tmp_path / f"{tag}.jpg")]) for tag in tags("a", 4)]
    return write(tmp_path / "a.jsonl", rows)


def own_template(folder, body):
    path = folder / "own_template.py"
    path.write_text(OWN_TEMPLATE.format(module="swift.llm" if IS_SWIFT_3 else "swift.template", body=body))
    return {"template": "own", "external_plugins": path}


def test_every_template_that_asks_for_the_model_is_listed():
    assert templates_that_need(Need.UNKNOWN) == set(), "Read these, and list them in hosts/swift/templates.py."


def test_only_templates_that_run_a_network_get_no_workers():
    newer = set() if IS_SWIFT_3 else {"mimo_v2", "qwen3_tts"}
    assert templates_that_need(Need.NETWORK) == {"step_audio", "emu3_chat", "emu3_gen", *newer}


@pytest.mark.parametrize(
    ("base", "attributes", "expected"),
    [
        ("qwen2_5_vl", {}, Need.UNKNOWN),
        ("qwen2_5_vl", {"vlm_stream_workers": True}, Need.ATTRIBUTES),
        ("llava1_5_hf", {}, Need.NOTHING),
        ("llava1_5_hf", {"use_model": True}, Need.UNKNOWN),
        ("emu3_chat", {}, Need.NETWORK),
    ],
)
def test_a_users_class_is_not_trusted_for_its_name_or_its_base(base, attributes, expected):
    base_class = TEMPLATE_MAPPING[base].template_cls
    assert need(type(base_class.__name__, (base_class,), attributes)) is expected


@pytest.mark.slow
@pytest.mark.parametrize("template", ["llava_onevision1_5", *["llava_onevision2"] * (not IS_SWIFT_3)])
def test_workers_and_tools_serve_a_template_that_sets_use_model(train, job, data, template):
    """These two work on Qwen's processor."""
    fields = {"settings": {"template": template}, "shuffle": False, "batch": 2}
    ours, stock = train(data, **fields), train(data, plugin=False, **fields)
    assert "workers per rank" in ours.log
    assert ours.tags() == tags("a", 4)
    assert ours.tensors() == stock.tensors()
    assert run_tool(job(data, **fields), "check", "--deep")[0] == 0
    assert run_tool(job(data, **fields), "compare")[0] == 0


@pytest.mark.slow
def test_a_users_template_gets_workers_once_it_says_that_it_is_safe(train, job, data, tmp_path):
    unknown = train(data, settings=own_template(tmp_path, "pass"))
    assert "Rows load with no workers. Own sets use_model" in unknown.log
    assert "workers per rank" not in unknown.log
    assert "set vlm_stream_workers = True" in refusal(job(data, settings=own_template(tmp_path, "pass")), "check")

    settings = own_template(tmp_path, "vlm_stream_workers = True")
    safe = train(data, settings=settings)
    assert "workers per rank" in safe.log
    assert sorted(safe.tags()) == tags("a", 4)
    assert safe.tensors() == unknown.tensors()
    assert run_tool(job(data, settings=settings), "check", "--deep")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "compare"])
@pytest.mark.parametrize(("template", "reason"), [("step_audio", "It runs a network"), ("yi_vl", "vision tower")])
def test_the_tools_say_why_they_cannot_serve_a_template(job, data, command, template, reason):
    message = refusal(job(data, settings={"template": template}), command)
    assert f"Only training can check rows with the template {template}." in message
    assert reason in message


@pytest.mark.slow
def test_the_tools_say_so_when_the_model_cannot_be_built(job, data):
    message = refusal(job(data, family="llava", settings={"template": "ovis2_5"}), "check", before=hide_the_model)
    assert "could not be built without weights" in message


def hide_the_model():
    """As when a library that the model's code imports is not installed."""
    sys.modules["transformers.models.llama.modeling_llama"] = None


def refusal(job, command, before=None):
    status, _ = run_tool(job, command, before=before)
    log = (job.out / "log.txt").read_text()
    assert status == 2
    assert "Traceback" not in log
    return log
