"""Every setting that bears on data is honoured, refused, or known to have no effect on it."""

import inspect
import logging
import re
from dataclasses import dataclass, field, fields

import pytest
from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from tests.support.data import tags, texts
from tests.support.jobs import HOST, IS_LLAMAFACTORY_094, IS_SWIFT_3
from vlm_data_plugin.hosts.settings import warn_of_unknown
from vlm_data_plugin.hosts.trainer.settings import ACCELERATOR, TRAINING
from vlm_data_plugin.log import logger

SWIFT = HOST == "swift"
ABOUT_LOADING = re.compile("accumulation|batch|column|data|length|pack|parallel|sampl|seed|shuffl|token(s|ize)|worker")

if SWIFT:
    from vlm_data_plugin.hosts.swift.settings import DATA
    from vlm_data_plugin.hosts.swift.versions import DataArguments, TemplateArguments
    from vlm_data_plugin.hosts.swift.versions import SftArguments as HostArguments
else:
    from llamafactory.data import parser
    from llamafactory.hparams import DataArguments
    from llamafactory.hparams import TrainingArguments as HostArguments

    from vlm_data_plugin.hosts.llamafactory.settings import DATA, ENTRY


def names(*classes):
    return [each.name for kind in classes for each in fields(kind)]


def test_every_data_argument_is_listed():
    assert [name for name in names(DataArguments, *[TemplateArguments] if SWIFT else []) if name not in DATA] == []


def test_every_training_argument_about_loading_is_listed():
    about_loading = list(filter(ABOUT_LOADING.search, names(TrainingArguments, HostArguments)))
    assert "dataloader_drop_last" in about_loading
    assert [name for name in about_loading if name not in TRAINING and name not in DATA] == []
    assert [name for name in names(AcceleratorConfig) if name not in ACCELERATOR] == []


@pytest.mark.skipif(SWIFT, reason="its dataset_info.json fills a registration, which the next test covers")
def test_every_key_of_a_dataset_entry_is_listed():
    reading = inspect.getsource(parser.DatasetAttr.join) + inspect.getsource(parser.get_dataset_list)
    keys = set(re.findall(r'(?<!default=)(?<!DatasetAttr\()"(\w+)"', reading))
    keys -= {"ONLINE", "hf_hub", "ms_hub", "om_hub", "dataset", "DatasetAttr"}
    assert {"file_name", "split", "role_tag"} < keys
    assert [key for key in keys | set(names(parser.DatasetAttr)) if key not in ENTRY] == []


@pytest.mark.skipif(not SWIFT, reason="it is about ms-swift")
def test_every_field_of_a_registration_is_listed():
    from vlm_data_plugin.hosts.swift.settings import REGISTRATION
    from vlm_data_plugin.hosts.swift.versions import dataset

    assert [name for name in names(dataset.DatasetMeta, dataset.SubsetDataset) if name not in REGISTRATION] == []


def test_a_newer_hosts_field_gets_a_warning_once_it_is_set(monkeypatch, caplog):
    @dataclass
    class Newer(DataArguments):
        deduplicate: bool = False
        filters: list = field(default_factory=list)

    assert DATA.unknown_in(Newer()) == []
    monkeypatch.setattr(logger, "propagate", True)
    with caplog.at_level(logging.WARNING, logger.name):
        warn_of_unknown(DATA.unknown_in(Newer(deduplicate=True, filters=["x"])))
    assert "does not know deduplicate, filters" in caplog.text


REFUSED = {
    "--packing_strategy sequential": SWIFT
    and not IS_SWIFT_3
    and {"settings": {"packing": True, "packing_strategy": "sequential", "attn_impl": "flash_attn"}},
    "include_tokens_per_second": (IS_SWIFT_3 or IS_LLAMAFACTORY_094)
    and {"settings": {"include_tokens_per_second": True}},
    "accelerator_config.split_batches": not SWIFT
    and {"ranks": 2, "batch": 2, "settings": {"accelerator_config": {"split_batches": True}}},
    "accelerator_config.even_batches": not SWIFT
    and {"ranks": 2, "settings": {"accelerator_config": {"even_batches": False}}},
}


@pytest.mark.parametrize("name", [name for name, applies in REFUSED.items() if applies])
def test_a_setting_that_stock_obeys_and_we_cannot_is_refused_by_name(attempt, tmp_path, name):
    run = attempt(texts(tmp_path, "a", 4), **REFUSED[name])
    assert run.status
    assert f"vlm-stream cannot run with {name}" in run.log
    assert run.batches() == []


@pytest.mark.skipif(SWIFT, reason="its own loader ignores it")
def test_splitting_batches_over_one_rank_changes_nothing(train, tmp_path):
    settings = {"accelerator_config": {"split_batches": True}}
    assert train(texts(tmp_path, "a", 4), shuffle=False, settings=settings).tags() == tags("a", 4)
