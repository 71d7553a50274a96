"""Run a command as a small container would, and print what it used as one JSON line.

    python -m tests.support.capped [--memory GIB] [--shm MIB] [--seconds N] -- COMMAND ...

--memory  Stands in for the kernel's OOM killer: when the summed PSS of the command's process
          tree passes the cap, the process with the largest RSS gets SIGKILL. No cgroup is made,
          so the command has to be told the limit. It polls, so a fast spike can overshoot, and
          it does not see shared memory that no process has mapped.
--shm     Gives the command a private /dev/shm of that size (needs root; Docker's default is 64).
--seconds Ends the command's process tree after that long.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from typing import Any

import psutil

POLL_SECONDS = 0.2


def sample(root: psutil.Process) -> dict[psutil.Process, Any]:
    sizes = {}
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                sizes[process] = process.memory_full_info()
    return sizes


def kill(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", type=float, default=float("inf"))
    parser.add_argument("--shm", type=int)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    command = args.command
    if args.shm:
        mount = f'mount -t tmpfs -o size={args.shm}m tmpfs /dev/shm && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", mount, "sh", *command]

    start = time.monotonic()
    child = subprocess.Popen(command)
    root = psutil.Process(child.pid)
    with contextlib.suppress(psutil.AccessDenied):
        psutil.Process().nice(-10)  # keep polling on time when the command fills every core
    seen: set[psutil.Process] = set()
    killed: set[psutil.Process] = set()
    peak = most_processes = 0
    timed_out = False
    while child.poll() is None:
        sizes = sample(root)
        seen.update(sizes)
        total = sum(size.pss for size in sizes.values())
        peak, most_processes = max(peak, total), max(most_processes, len(sizes))
        if total > args.memory * 2**30 and killed.isdisjoint(p for p in sizes if sizes[p].rss):
            victim = max(sizes, key=lambda process: sizes[process].rss)
            killed.add(victim)
            kill(victim)
        if time.monotonic() - start > args.seconds:
            timed_out = True
            for process in sizes:
                kill(process)
        time.sleep(POLL_SECONDS)

    wall = time.monotonic() - start
    _, orphans = psutil.wait_procs(list(seen - {root}), timeout=5)
    for process in orphans:
        kill(process)
    summary = {
        "exit": child.returncode,
        "wall_s": round(wall, 1),
        "peak_pss_gib": round(peak / 2**30, 2),
        "most_processes": most_processes,
        "oom_kills": len(killed),
        "timed_out": timed_out,
        "orphans": len(orphans),
    }
    print(json.dumps(summary), flush=True)
    return int(child.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
