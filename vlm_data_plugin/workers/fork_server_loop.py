"""The fork server's main loop: start and end workers as the rank asks. It runs in the fork server only."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import wait

from vlm_data_plugin.workers.forking import fork, kill_and_reap
from vlm_data_plugin.workers.ipc import Channel
from vlm_data_plugin.workers.messages import AddClient, EndWorker, StartWorker, WorkerEnded, WorkerStarted
from vlm_data_plugin.workers.task import Work
from vlm_data_plugin.workers.worker import run_worker

_POLL_SECONDS = 0.5


def run_fork_server(channel: Channel, works: Sequence[Work], rank_pid: int) -> None:
    """Runs until the rank ends or closes the channel. Workers inherit all that is set here."""
    gc.freeze()  # a collection would touch, and so copy, every object of the rank
    channel.close_all_others()
    _drop_signal_handlers()
    _use_one_thread()
    clients: dict[Channel, Work] = {}
    # The parent-death signal follows the forking thread, which may end before the rank does. So poll.
    while os.getppid() == rank_pid:
        readable = wait([each.socket for each in (channel, *clients)], _POLL_SECONDS)
        for client in [client for client in clients if client.socket in readable]:
            try:
                _answer(client, clients[client])
            except (EOFError, ConnectionError):  # its pool has closed
                client.close()
                del clients[client]
        if channel.socket in readable:
            request = channel.expect(AddClient)
            clients[Channel.adopt(request.descriptor)] = works[request.place]


def _answer(client: Channel, work: Work) -> None:
    match client.receive():
        case StartWorker(descriptor):
            worker_end = Channel.adopt(descriptor)
            pid = fork(partial(run_worker, worker_end, work, os.getpid()))
            worker_end.close()
            client.send(WorkerStarted(pid))
        case EndWorker(pid):
            client.send(WorkerEnded(kill_and_reap(pid)))


def _drop_signal_handlers() -> None:
    """The trainer's handlers, such as one that saves a checkpoint, must run in the rank alone.

    A scheduler sends SIGTERM to every process of a job. A rank that handles it needs its workers for one more step.
    """
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _use_one_thread() -> None:
    """The rank's thread pools do not survive a fork, and the workers are parallel already."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(1)
