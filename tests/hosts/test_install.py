"""Installed as users install it, and run through the real command line from outside the checkout."""

import subprocess

import pytest

from tests.hosts.test_parity import FAMILIES, settings_for, varied_rows
from tests.support.data import write
from tests.support.installs import ROOT, environment_without_the_plugin, uv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    programs, package = environment_without_the_plugin(folder / "env"), f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        uv("build", "--wheel", "--out-dir", folder)
        (package,) = folder.glob("*.whl")
    uv("pip", "install", "--no-deps", "--refresh-package", "vlm-data-plugin", "--python", programs / "python", package)
    assert subprocess.check_output([programs / "vlm-stream", "register-path"], text=True).startswith(str(folder))
    return programs


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_equals_stock(train, tmp_path, installed, family):
    data = write(tmp_path / "a.jsonl", varied_rows(tmp_path, family))
    ours = train(data, bin=installed, command_line=True, **settings_for(family))
    assert "Loading lazily" in ours.log
    assert ours.tensors() == train(data, plugin=False, **settings_for(family)).tensors()
