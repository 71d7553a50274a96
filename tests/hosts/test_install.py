"""Installed as users install it, and run through the real command line from outside the checkout."""

import subprocess

import pytest

from tests.hosts.test_parity import FAMILIES, settings_for, varied_rows
from tests.support.data import write
from tests.support.installs import ROOT, environment_without_the_plugin, uv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["wheel", "git", "git-without-a-compiler"])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    programs, package = environment_without_the_plugin(folder / "env"), f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        uv("build", "--wheel", "--out-dir", folder)
        (package,) = folder.glob("*.whl")
        assert "-py3-none-linux_" in package.name
    has_compiler = request.param != "git-without-a-compiler"
    with pytest.MonkeyPatch.context() as patch:
        if not has_compiler:
            patch.setenv("CC", str(folder / "cc"))
        uv("pip", "install", "--no-deps", "--no-cache", "--python", programs / "python", package)
    doctor = subprocess.run([programs / "vlm-stream", "doctor"], capture_output=True, text=True, cwd=folder).stdout
    assert ("resize matches Pillow" if has_compiler else "not compiled") in doctor
    assert subprocess.check_output([programs / "vlm-stream", "register-path"], text=True).startswith(str(folder))
    return programs


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_equals_stock(train, tmp_path, installed, family):
    data = write(tmp_path / "a.jsonl", varied_rows(tmp_path, family))
    ours = train(data, bin=installed, command_line=True, **settings_for(family))
    assert "Loading lazily" in ours.log
    assert "does not match" not in ours.log
    assert ours.tensors() == train(data, plugin=False, **settings_for(family)).tensors()
