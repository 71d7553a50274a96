"""An encoder that needs no model, and ranks that need no launcher, for tests of the DataLoader."""

import json
import multiprocessing
from datetime import timedelta

import torch.distributed as dist

from tests.support.data import dialogue, tags, write
from vlm_data_plugin import Config, DataLoader, Encoded, Encoder, StreamError, open_dataset

BROKEN = '{"messages": [{"role": "us'


class Letters(Encoder):
    """Each letter is a token, and a batch is the list of its answers."""

    limit = 64

    def __init__(self, pack_length=None):
        self.pack_length = pack_length

    def encode(self, row):
        return Encoded(list("".join(row.texts()).encode()), True, lambda: {"answer": row.texts()[-1]})

    def collate(self, rows):
        return [[row["answer"] for row in each] if self.pack_length else each["answer"] for each in rows]


def rows_file(folder, count, bad=(), name="a"):
    rows = [BROKEN if i in bad else dialogue("?" * (1 + i * 7 % 23), tag) for i, tag in enumerate(tags(name, count))]
    return write(folder / f"{name}.jsonl", rows)


def dataset_of(path, pack_length=None, shuffle=True, seed=42, **options):
    return open_dataset(path, Letters(pack_length), shuffle=shuffle, seed=seed, config=Config(**options))


def flat(batches):
    return [row for batch in batches for row in batch]


def on_ranks(function, folder, ranks=2, timeout=30):
    """What `function(rank)` returns on each rank of a real process group, or the message that it stops with."""

    def run(rank):
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, timedelta(seconds=timeout), world_size=ranks, rank=rank)
        try:
            result = function(rank)
        except StreamError as error:
            result = str(error)
        (folder / f"result{rank}.json").write_text(json.dumps(result))
        dist.barrier()

    processes = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * ranks
    return [json.loads((folder / f"result{rank}.json").read_text()) for rank in range(ranks)]


def batches_until(loader, epochs):
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        yield from loader


def released_loader(folder, pack_length):
    """The loader whose state and batches are in tests/released. The state is the one after three batches."""
    data = rows_file(folder, 60, bad=[2, 7])
    return DataLoader(dataset_of(data, pack_length, max_bad_fraction=1), 2, workers=1)
