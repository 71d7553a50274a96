"""Indexing annotation files, against `datasets.load_dataset`. Each is timed in a fresh process, after its imports."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import MIB, main, report
from tests.support.cache import cached_workload

_OURS = "from vlm_data_plugin.sources.files import Cache, Files", "Files([path], Cache(cache))"
_FOLDER = "from vlm_data_plugin.sources.files import Cache, Files, files_at", "Files(files_at(path), Cache(cache))"
_STOCK = "from datasets import load_dataset", "load_dataset('json', data_files=path, cache_dir=cache)"
_SCRIPT = """
import sys, time
from pathlib import Path
{}
path, cache = sys.argv[1:]
started = time.process_time()
{}
print(time.process_time() - started, Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def cost(code: tuple[str, str], path: Path, runs: int = 3) -> tuple[float, int]:
    """CPU seconds and peak bytes."""
    results = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", _SCRIPT.format(*code), path, cache]
            seconds, kib = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
            results.append((float(seconds), int(kib) * 1024))
    return min(results)


def write(path: Path, rows: int) -> Path:
    """The rows of `multi`, over and over."""
    lines = cached_workload("multi", 3_000).read_text().splitlines()
    is_array = path.suffix == ".json"
    records = [json.dumps(json.loads(line), indent=2) for line in lines] if is_array else lines
    with path.open("w") as file:
        file.write("[\n" * is_array)
        file.writelines(records[row % len(records)] + "," * (is_array and row < rows - 1) + "\n" for row in range(rows))
        file.write("]" * is_array)
    return path


def million_rows() -> None:
    for suffix in ".jsonl", ".json":
        with tempfile.TemporaryDirectory() as folder:
            tenth, _ = cost(_OURS, write(Path(folder, f"a{suffix}"), 100_000))
            path = write(Path(folder, f"a{suffix}"), 1_000_000)
            (seconds, peak), (stock, _) = cost(_OURS, path), cost(_STOCK, path, runs=1)
            report(
                f"{suffix}, speed", f"{seconds:.2f} CPU s, {stock / seconds:.1f}x load_dataset", stock >= 10 * seconds
            )
            report(f"{suffix}, memory", f"{peak / MIB:.0f} MiB", peak < 100e6)
            report(f"{suffix}, ten times the rows", f"{seconds / tenth:.1f} times the time", seconds <= 11 * tenth)


def many_files() -> None:
    seconds = []
    for files in 500, 5_000:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(files):
                Path(folder, f"{number}.jsonl").write_text(f'{{"n": {number}}}\n' * 10)
            seconds.append(cost(_FOLDER, Path(folder))[0])
    few, many = seconds
    figure = f"{many / few:.1f} times the time ({few:.2f} and {many:.2f} CPU s)"
    report("ten times the files, with an empty cache", figure, many <= 13 * few)


if __name__ == "__main__":
    main(million_rows, many_files)
