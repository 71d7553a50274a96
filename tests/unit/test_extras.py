"""The extras, added to an environment that has a host's `datasets` already."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.installs import ROOT, uv
from vlm_data_plugin.cli import doctor

pytestmark = pytest.mark.slow

ENVIRONMENTS = "".join(path.read_text() for path in ROOT.glob("environments/*.txt"))


@pytest.mark.parametrize("datasets", sorted(set(re.findall(r"^datasets==\S+", ENVIRONMENTS, re.MULTILINE))))
def test_an_extra_leaves_datasets_and_its_fsspec_as_they_are(tmp_path, datasets):
    uv("venv", "--quiet", "--python", sys.executable, tmp_path)
    uv("pip", "install", "--quiet", "--python", tmp_path, datasets)
    for extra, package in ("s3", "s3fs"), ("gs", "gcsfs"):
        command = [os.environ.get("UV", "uv"), "pip", "install", "--dry-run", "--python", tmp_path, f".[{extra}]"]
        plan = subprocess.run(command, check=True, cwd=ROOT, capture_output=True, text=True).stderr
        assert f" + {package}==" in plan
        assert re.findall(r"^ - (?:datasets|fsspec)==.*", plan, re.MULTILINE) == []


@pytest.mark.parametrize(
    ("version", "is_served"),
    [("3.11.3", False), ("3.12.6", True), ("4.2.3", True), ("4.6.1", True), ("4.7.0.dev0", False)],
)
def test_the_doctor_accepts_the_versions_between_those_that_are_tested(monkeypatch, version, is_served):
    monkeypatch.setattr(doctor, "_version_of", {"ms-swift": version, "transformers": "5.0"}.get)
    assert all(finding.remedy is None for finding in doctor._hosts()) == is_served
