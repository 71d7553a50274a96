"""Whether one packed epoch reaches every row once, and how full its packs are.

The host measures each row once. The loader's own estimate and schedule are then replayed over those lengths.
"""

import importlib
import os
from collections import Counter
from statistics import mean

from benchmarks.harness import LLAMAFACTORY, job, main, report
from tests.support.jobs import HOST, PROBE, Job
from tests.support.replay import replay
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.mixture import RowId

_SEEDS = 20
_SETTINGS = {"neat_packing": True, "image_max_pixels": 262144}
if not LLAMAFACTORY:
    _SETTINGS = {"packing": True, "max_pixels": 262144, "external_plugins": PROBE / "without_flash_attention.py"}


def packed_job(name: str, rows: int) -> Job:
    return job(name, rows, "packed", length=4096, settings=_SETTINGS, env={"PROBE_DIGESTS": "0"})


def measured(run: Job) -> tuple[LazyDataset, dict[RowId, int]]:
    """Its training rows, and the length of each."""
    os.environ.update(run.environment())
    host = importlib.import_module(f"vlm_data_plugin.hosts.{HOST}.describe")
    dataset = host.describe([*["sft"] * (not LLAMAFACTORY), *run.arguments()], str(run.out)).training
    visits = scan_rows(RowVisitor.measuring(dataset), range(len(dataset)), workers=run.workers)
    return dataset, {dataset.sampler.row_at(0, outcome.position): outcome.tokens for outcome, _ in visits}


def one_epoch(name: str, least_fill: float) -> None:
    dataset, lengths = measured(packed_job(name, 20_000))
    for ranks in 1, 2, 8:
        whole, repeats, fills = 0, [], []
        for seed in range(_SEEDS):
            seeded = LazyDataset(dataset.components, dataset.encoder, dataset.config, seed=seed, shuffle=True)
            (packs,) = replay(seeded, lengths.__getitem__, ranks)
            seen = Counter(row for pack in packs for row in pack)
            whole += len(seen) == len(lengths)
            repeats.append((seen.total() - len(seen)) / len(lengths))
            fills.append(sum(map(lengths.get, seen.elements())) / len(packs) / dataset.encoder.pack_length)
        report(
            f"{name}, 20,000 rows, packed at 4096, {ranks} rank(s)",
            f"no row missed for {whole} of {_SEEDS} seeds, at most {max(repeats):.2%} repeated, {mean(fills):.1%} full",
            whole >= 0.95 * _SEEDS and max(repeats) < 0.01 and mean(fills) >= least_fill,
        )


def text() -> None:
    one_epoch("text", 0.97)


def mixed() -> None:
    one_epoch("mixed", 0.94)


def agreement() -> None:
    """The replay against the batches that reach the model, on more rows than are sampled."""
    run = packed_job("mixed", 2048)
    trained = [sorted(batch["tags"]) for batch in run.run().ok().batches()]
    dataset, lengths = measured(run)
    replayed = [sorted(f"mixed-{row.row}" for row in pack) for pack in replay(dataset, lengths.__getitem__)[0]]
    same = sum(ours == theirs for ours, theirs in zip(replayed, trained, strict=False))
    seen = Counter(tag for pack in trained for tag in pack)
    figure = f"{same} of {len(trained)} packs as replayed, {len(seen):,} rows in {seen.total():,} places"
    report("mixed, 2,048 rows, one epoch in the trainer", figure, replayed == trained)


if __name__ == "__main__":
    main(text, mixed, agreement)
