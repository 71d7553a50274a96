"""Environments that have the host, and the plugin only as a user would have put it there."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment_without_the_plugin(folder):
    """Its bin folder. The host's packages come through a path entry, whose own .pth files are not read."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "host.pth").write_text(sysconfig.get_path("purelib"))
    for name in "llamafactory-cli", "swift", "torchrun":
        if (script := Path(sys.executable).with_name(name)).exists():
            (folder / "bin" / name).write_text(script.read_text().replace(sys.prefix, str(folder)))
            (folder / "bin" / name).chmod(0o755)
    return folder / "bin"


def uv(*arguments):
    subprocess.run([os.environ.get("UV", "uv"), *arguments], check=True, cwd=ROOT)
