"""Check this environment for problems, and say how to fix each of them."""

import argparse
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from packaging.version import Version

from vlm_data_plugin import __version__
from vlm_data_plugin.cli.config_arguments import offline
from vlm_data_plugin.config import Config, read_config
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.llamafactory.patches import Patches as LlamaFactoryPatches
from vlm_data_plugin.hosts.megatron.patches import MegatronPatches
from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.hosts.swift.patches import Patches as SwiftPatches
from vlm_data_plugin.log import format_bytes
from vlm_data_plugin.media.patches import MediaPatches
from vlm_data_plugin.patching import PatchTable

_TESTED = {"llamafactory": ("0.9.4", "0.9.5"), "ms-swift": ("3.12", "4.6")}  # the oldest and newest supported versions
_PATCH_TABLES: list[type[PatchTable]] = [
    LlamaFactoryPatches,
    SwiftPatches,
    MegatronPatches,
    TransformersPatches,
    MediaPatches,
]
_HOOK = "vlm_data_plugin.hosts.llamafactory.hook"
_LEAST_FREE_BYTES = 2 * 2**30


class Finding(NamedTuple):
    """One line of the report. A finding counts as a problem if it has a `remedy`, which says how to fix it."""

    topic: str
    seen: str
    remedy: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `vlm-stream doctor` to its parser."""
    parser.epilog = "The exit code is 1 if there is a problem."
    parser.add_argument("--patches", action="store_true", help="list the patched functions, and check that each exists")


def run(arguments: argparse.Namespace) -> int:
    """Prints the findings. Returns 1 if there is a problem, and otherwise 0."""
    findings = [Finding("plugin", f"{__version__}, on Python {platform.python_version()} at {sys.executable}")]
    findings += _hosts()
    findings += _patches(in_full=arguments.patches)
    try:
        config = read_config()
    except StreamError as error:
        findings.append(Finding("options", "a VLM_STREAM_* environment variable is invalid", str(error)))
        config = Config()
    findings += [_kernels(), *_machine(config), _cache(config)]
    for finding in findings:
        print(f"{'PROBLEM' if finding.remedy else 'ok':<8}{finding.topic:<14}{finding.seen}")
        if finding.remedy:
            print(f"{'':<22}{finding.remedy}")
    return int(any(finding.remedy for finding in findings))


def _hosts() -> Iterator[Finding]:
    """Yields findings on the installed versions of the hosts, transformers and torch, and on the hosts' hooks."""
    versions = {name: _version_of(name) for name in (*_TESTED, "transformers", "torch")}
    installed = {name: version for name, version in versions.items() if version}
    for name, version in installed.items():
        tested = _TESTED.get(name, ())
        is_known = not tested or _is_within(version, *tested)
        remedy = (
            f"The plugin is tested with versions {' and '.join(tested)}. "
            "Install one of them, or compare a short run with and without the plugin."
        )
        yield Finding(name, version, None if is_known else remedy)
    if "transformers" not in installed:
        yield Finding("trainer", "none is installed", "Install the plugin in the environment that has your trainer.")
    if installed.keys() >= _TESTED.keys():
        yield Finding(
            "trainers",
            "both are installed",
            "LLaMA-Factory and ms-swift need different versions of `datasets`. Install each in its own environment.",
        )
    if "llamafactory" in installed:
        # Test a new interpreter, as training would start. The current process may have loaded the hook in another way.
        is_live = not subprocess.call([sys.executable, "-c", f"import sys; sys.exit({_HOOK!r} not in sys.modules)"])
        remedy = "Python did not read vlm_data_plugin.pth. Install with plain pip, or apply patches/llamafactory.patch."
        yield Finding("hook", "live" if is_live else "not live", None if is_live else remedy)
    if "ms-swift" in installed:
        yield Finding("hook", 'ms-swift loads the plugin through --custom_register_path "$(vlm-stream register-path)"')


def _is_within(version: str, first: str, last: str) -> bool:
    lowest, highest = Version(first).release, Version(last).release
    return lowest <= Version(version).release[: len(highest)] <= highest


def _patches(in_full: bool) -> Iterator[Finding]:
    """Yields the number of patches for each installed library, or with `in_full` a checked finding for each patch.

    Checking is optional because it imports the host, which is slow.
    """
    for table in _PATCH_TABLES:
        if not _version_of(table.library()):
            continue
        patches = [patch for patch in table if patch.is_for_this_version]
        if not in_full:
            yield Finding("patches", f"{len(patches)} for {table.title()}; --patches lists and checks them")
            continue
        missing = next((name for name in table.needs() if not find_spec(name)), None)
        for patch in patches:
            if missing:
                yield Finding("patch", f"{patch} (not checked, since {missing} is not installed): {patch.value.why}")
                continue
            with offline():
                is_there = hasattr(patch.owner, patch.value.attribute)
            versions = f" ({table.library()}{patch.value.versions})" if patch.value.versions else ""
            if is_there:
                yield Finding("patch", f"{patch}{versions}: {patch.value.why}")
            elif patch.value.is_optional:
                yield Finding("patch", f"{patch} is not in this version, and the plugin does without it")
            else:
                remedy = "Install a version that docs/hosts.md lists, or upgrade vlm-data-plugin."
                yield Finding("patch", f"{patch} is not in this version of {table.library()}", remedy)


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _kernels() -> Finding:
    """Returns a finding on the compiled image kernels. Missing kernels are not a problem: the tensors are the same."""
    import PIL

    from vlm_data_plugin.media import kernels
    from vlm_data_plugin.media.resizing import pass_order

    compiled = kernels.compiled()
    if not compiled:
        seen = (
            "not compiled, so images load more slowly. "
            "Install a C compiler, and then reinstall the plugin without the installer's cache"
        )
    elif not pass_order():
        seen = (
            f"the compiled resize does not match Pillow {PIL.__version__}, so Pillow's slower resize is used. "
            "Upgrade the plugin"
        )
    else:
        seen = f"{'AVX2' if compiled.uses_avx2 else 'portable C'}, and the resize matches Pillow {PIL.__version__}"
    return Finding("kernels", seen)


def _machine(config: Config) -> Iterator[Finding]:
    """Yields findings on the memory and the CPUs."""
    from vlm_data_plugin.workers.cpus import default_workers, usable_cpus
    from vlm_data_plugin.workers.memory_monitor import MemoryMonitor

    monitor = MemoryMonitor(config.memory_limit)
    reading = monitor.read()
    remedy = f"Under {format_bytes(_LEAST_FREE_BYTES)} is free. Give the job more memory, or raise memory_limit."
    yield Finding("memory", str(reading), remedy if reading.limit - reading.used < _LEAST_FREE_BYTES else None)
    if monitor.kills_all:  # not reported as a problem, because few users can change this setting
        seen = (
            "memory.oom.group is set: if memory runs out, the whole container is killed, "
            "so the plugin keeps more memory free"
        )
        yield Finding("memory", seen)
    remedy = "Data loading will compete with training for the CPU. Give the job at least 2 CPUs for each GPU."
    seen = f"{usable_cpus():g}, so up to {default_workers()} workers for one rank unless you set the number of workers"
    yield Finding("CPUs", seen, remedy if usable_cpus() < 2 else None)


def _cache(config: Config) -> Finding:
    from vlm_data_plugin.storage.cache import Cache

    try:
        return Finding("cache", str(Cache(config.cache_dir).root))
    except StreamError as error:
        return Finding("cache", str(config.cache_dir), str(error))
