"""Compiles vlm_data_plugin/media/kernels.c when the package is built. Without a compiler, the package goes without."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "vlm_data_plugin/media/kernels.c"
LIBRARY = "vlm_data_plugin/media/libkernels.so"
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-shared", "-fPIC"]


class CompileKernels(BuildHookInterface):
    """An editable install gets the library beside its source. A wheel that has it serves any Python on its platform."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        library = Path(self.root, LIBRARY) if is_editable else Path(self._folder.name, "libkernels.so")
        if self._compile(library) and not is_editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(library)] = LIBRARY

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()

    def _compile(self, library: Path) -> bool:
        partial = library.with_suffix(f".{os.getpid()}.so")  # two environments may be installing one checkout
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run([*compiler, *FLAGS, SOURCE, "-o", partial, "-lm"], check=True, cwd=self.root)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"{SOURCE} was not compiled, so images will load more slowly: {error}")
            library.unlink(missing_ok=True)  # one from older source must not stay
            return False
        partial.replace(library)
        return True
