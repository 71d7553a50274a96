import pytest

from vlm_data_plugin.config import Config, parse_memory_limit, read_config
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.patching import require


def test_the_environment_overrides_the_yaml(monkeypatch):
    monkeypatch.setenv("VLM_STREAM_ROW_TIMEOUT", "2.5")
    config = read_config({"vlm_stream_row_timeout": 9, "vlm_stream_overflow": "skip", "cutoff_len": 1})
    assert (config.row_timeout, config.overflow, config.min_image_tokens) == (2.5, "skip", 64)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("overflw", "fit", "Did you mean vlm_stream_overflow"),
        ("overflow", "skipp", "Did you mean skip"),
        ("balance", False, "Did you mean none"),
        ("balance", "off", "Did you mean none"),
        ("min_image_tokens", "many", "whole number"),
        ("max_bad_fraction", 5, "from 0 to 1"),
        ("row_timeout", "nan", "above 0"),
        ("memory_limit", 200, "such as 200GiB"),
        ("min_image_scale", 50, "from 0 to 1"),
        ("per_dataset", "ocr=skip", "datasets with their options"),
        ("per_dataset", '{"ocr": {"overflow": "skip"}', "datasets with their options"),
        ("per_dataset", {"overflow": "skip"}, "datasets with their options"),
        ("per_dataset", {"ocr": {"overflow": "skipp"}}, "for ocr: overflow cannot be 'skipp'. Did you mean skip"),
        ("per_dataset", {"ocr": {"decode": "fast"}}, "decode cannot be set for one dataset"),
    ],
)
def test_a_bad_option_says_what_would_do(key, value, message):
    with pytest.raises(StreamError, match=message):
        read_config({f"vlm_stream_{key}": value})


@pytest.mark.parametrize(("name", "value"), [("row_timeout", "5"), ("memory_limit", 1), ("min_image_scale", None)])
def test_a_value_of_the_wrong_type_is_named(name, value):
    with pytest.raises(StreamError, match=f"{name} cannot be {value!r}"):
        Config(**{name: value})


@pytest.mark.parametrize(("text", "size"), [("auto", None), ("2GiB", 2**31), ("1.5 gb", 15 * 10**8), ("80%", 800)])
def test_memory_limits(text, size):
    assert parse_memory_limit(text, total=1000) == size


@pytest.mark.parametrize(
    "text", ['{"ocr": {"overflow": "skip"}}', "{'ocr': {'overflow': 'skip'}}", "{ocr: {overflow: Skip}}"]
)
def test_a_datasets_own_options_beat_the_runs_wherever_each_is_set(monkeypatch, text):
    monkeypatch.setenv("VLM_STREAM_PER_DATASET", text)
    monkeypatch.setenv("VLM_STREAM_MIN_IMAGE_SCALE", "0.1")
    config = read_config({"vlm_stream_per_dataset": {"ocr": {"overflow": "error", "min_image_scale": 0.5}}})
    own = config.overridden(config.per_dataset["ocr"])
    assert (own.overflow, own.min_image_scale, config.overflow, config.min_image_scale) == ("skip", 0.5, "fit", 0.1)
    assert hash(config)


def test_a_moved_seam_is_refused():
    with pytest.raises(StreamError, match="This version of Host is not supported: Config has no get_dataset"):
        require("Host", Config, "overflow", "get_dataset")


def test_a_switch_is_read_as_people_write_it():
    assert [read_config({"vlm_stream_in_process": word}).in_process for word in (True, "1", "No")] == [
        True,
        True,
        False,
    ]
    with pytest.raises(StreamError, match="It must be true or false"):
        read_config({"vlm_stream_in_process": "maybe"})
