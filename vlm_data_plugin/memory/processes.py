"""What this rank and its descendants use, counting pages that they share once.

PSS is the right measure, but reading it walks the page tables. So it is read now and then, and in between
each process is followed by the change in its RSS, which is nearly free.
"""

import contextlib
import os
import time

import psutil

_LAUNCHERS = {
    "accelerate", "deepspeed", "deepspeed.launcher.launch", "llamafactory-cli", "llamafactory.cli", "lmf",
    "swift", "swift.cli.main", "torch.distributed.run", "torchrun",
}  # fmt: skip
_PSS_PAUSE_FACTOR = 200  # keeps PSS readings to 0.5% of a core
_SHORTEST_PSS_PAUSE = 2.0


class ProcessTree:
    def __init__(self) -> None:
        self._rank = psutil.Process()
        self._launchers = _find_launchers(self._rank)
        self._shared: dict[psutil.Process, int] = {}  # the part of each RSS that is counted elsewhere
        self._next_refresh = 0.0
        self.launcher_bytes = 0  # kept apart, as the ranks of a node have their launchers in common

    def used(self) -> int:
        started = time.thread_time()
        refresh = time.monotonic() >= self._next_refresh
        total, shared = 0, {}
        for process in [self._rank, *self._rank.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                if refresh or process not in self._shared:
                    # The others' shares of a newcomer's forked pages have not been lowered yet.
                    rss, own = _measure(process, "pss" if refresh else "uss")
                    shared[process] = rss - own
                else:
                    rss, shared[process] = process.memory_info().rss, self._shared[process]
                total += max(rss - shared[process], 0)
        departed = self._shared.keys() - shared.keys()
        self._shared = shared
        if refresh:
            with contextlib.suppress(psutil.Error):
                self.launcher_bytes = sum(_measure(launcher, "pss")[1] for launcher in self._launchers)
            pause = _PSS_PAUSE_FACTOR * (time.thread_time() - started)
            self._next_refresh = time.monotonic() + max(pause, _SHORTEST_PSS_PAUSE)
        elif departed:  # their shares of common pages have passed to the rest
            self._next_refresh = 0
            return self.used()
        return total


def _measure(process: psutil.Process, field: str) -> tuple[int, int]:
    info = process.memory_full_info()
    return info.rss, getattr(info, field, info.uss)


def _find_launchers(rank: psutil.Process) -> list[psutil.Process]:
    launchers = []
    with contextlib.suppress(psutil.Error):
        for parent in rank.parents():
            if _LAUNCHERS.isdisjoint(map(os.path.basename, parent.cmdline()[:4])):
                break
            launchers.append(parent)
    return launchers
