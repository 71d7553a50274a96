"""The extras, added to an environment that has a host's `datasets` already."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.installs import ROOT, uv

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
