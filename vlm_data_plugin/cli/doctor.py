"""Show what the plugin finds in this environment, with the remedy for each problem."""

import argparse
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from vlm_data_plugin import __version__
from vlm_data_plugin.config import Config, read_config
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import format_bytes

_TESTED = {"llamafactory": ("0.9.4", "0.9.5"), "ms-swift": ("3.12", "4.6")}
_HOOK = "vlm_data_plugin.hosts.llamafactory.hook"
_LEAST_FREE_BYTES = 2 * 2**30


class Finding(NamedTuple):
    topic: str
    seen: str
    remedy: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if there is a problem."


def run(arguments: argparse.Namespace) -> int:
    findings = [Finding("plugin", f"{__version__}, on Python {platform.python_version()} at {sys.executable}")]
    findings += _hosts()
    try:
        config = read_config()
    except StreamError as error:
        findings.append(Finding("options", "a VLM_STREAM_ variable is wrong", str(error)))
        config = Config()
    findings += [*_machine(config), _cache(config)]
    for topic, seen, remedy in findings:
        print(f"{'PROBLEM' if remedy else 'ok':<8}{topic:<14}{seen}" + (f"\n{'':<22}{remedy}" if remedy else ""))
    return int(any(finding.remedy for finding in findings))


def _hosts() -> Iterator[Finding]:
    installed = {name: version for name in (*_TESTED, "transformers", "torch") if (version := _version_of(name))}
    for name, version in installed.items():
        tested = _TESTED.get(name, ())
        is_known = not tested or f"{version}.".startswith(tuple(f"{each}." for each in tested))
        remedy = f"It is tested with {' and '.join(tested)}. Install one of those, or compare a short run with stock."
        yield Finding(name, version, None if is_known else remedy)
    if "transformers" not in installed:
        yield Finding("trainer", "none is installed", "Install the plugin in the environment that has your trainer.")
    if installed.keys() >= _TESTED.keys():
        yield Finding(
            "trainers", "both are installed", "They need different `datasets`. Give each its own environment."
        )
    if "llamafactory" in installed:
        # A fresh interpreter, as training starts one. This one may have been given the plugin some other way.
        is_live = not subprocess.call([sys.executable, "-c", f"import sys; sys.exit({_HOOK!r} not in sys.modules)"])
        remedy = "Python did not read vlm_data_plugin.pth. Install with plain pip, or apply patches/llamafactory.patch."
        yield Finding("hook", "live" if is_live else "not live", None if is_live else remedy)
    if "ms-swift" in installed:
        yield Finding("hook", 'ms-swift loads it through --custom_register_path "$(vlm-stream register-path)"')


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _machine(config: Config) -> Iterator[Finding]:
    from vlm_data_plugin.workers.cpus import default_workers, usable_cpus
    from vlm_data_plugin.workers.memory_monitor import MemoryMonitor

    reading = MemoryMonitor(config.memory_limit).read()
    remedy = f"Under {format_bytes(_LEAST_FREE_BYTES)} is free. Give the job more memory, or raise memory_limit."
    yield Finding("memory", str(reading), remedy if reading.limit - reading.used < _LEAST_FREE_BYTES else None)
    remedy = "Loading will take turns with training. Give the job at least 2 CPUs for each GPU."
    seen = f"{usable_cpus():g}, so up to {default_workers()} workers for one rank unless you set a count"
    yield Finding("CPUs", seen, remedy if usable_cpus() < 2 else None)


def _cache(config: Config) -> Finding:
    from vlm_data_plugin.storage.cache import Cache

    try:
        return Finding("cache", str(Cache(config.cache_dir).root))
    except StreamError as error:
        return Finding("cache", str(config.cache_dir), str(error))
