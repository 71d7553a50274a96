"""Stand-ins for a network mount that blocks or goes away. They need no privileges."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager


@contextmanager
def blocked(files):
    """Makes opening any of `files` block in the kernel, as on a stalled NFS mount, for up to 45 seconds.

    Another process holds a write lease on each file. Linux makes `open` wait until that lease is given up.
    """
    command = [sys.executable, __file__, *map(str, files)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield


@contextmanager
def unmounted(link):
    """Makes the folder at the symbolic link `link` unavailable, so that it can be neither read nor created again."""
    target = link.resolve()
    away = target.rename(target.with_name(f"{target.name}-away"))
    try:
        yield
    finally:
        away.rename(target)


def mount_at(link):
    """Creates an empty folder that `unmounted` can take away."""
    (target := link.with_name(f"{link.name}-disk")).mkdir()
    link.symlink_to(target)
    return link


def _hold_leases(paths):
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    for descriptor in [os.open(path, os.O_RDONLY) for path in paths]:
        while True:
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                break
            except BlockingIOError:  # another process has the file open
                time.sleep(0.002)
    print("held", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _hold_leases(sys.argv[1:])
