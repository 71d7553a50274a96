"""Large parquet datasets, scaled down: the window of 4 GiB is 400 kB here, and the cache holds five windows."""

import itertools
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import dialogue, tags
from tests.support.letters import Letters, flat
from vlm_data_plugin import Config, DataLoader, open_dataset
from vlm_data_plugin.sources.parquet_file import ParquetFile

WINDOW = 400_000


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    monkeypatch.setattr("vlm_data_plugin.sampling.blocks.WINDOW_BYTES", WINDOW)
    monkeypatch.setattr("vlm_data_plugin.storage.cache._IN_USE_SECONDS", 0)


def shard(path, names, group_rows=10, bad=()):
    """Each row takes about 1 kB."""
    path.parent.mkdir(exist_ok=True)
    rows = [dialogue("?", name) | {"blob": random.Random(name).randbytes(1000)} for name in names]
    rows = [row | {"messages": []} if number in bad else row for number, row in enumerate(rows)]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group_rows)
    return path.parent


def loader_of(data, folder, limit=5 * WINDOW):
    config = Config(in_process=True, cache_dir=str(folder / "cache"), cache_limit=f"{limit // 1024}KiB")
    return DataLoader(open_dataset(data, Letters(), config=config), 8)


@pytest.mark.parametrize("bad", [(), (17, 60)])
def test_a_mix_stays_within_the_cache_limit_and_unpacks_each_row_group_at_most_twice(tmp_path, monkeypatch, bad):
    names = [f"d{number}-{part}" for number in range(25) for part in "ab"]
    for name in names:  # each file ends with a short row group, so blocks and row groups do not line up
        shard(tmp_path / name[:-2] / f"{name}.parquet", tags(name, 103), bad=bad)
    loader, unpacked, stock = loader_of(sorted(tmp_path.glob("d*")), tmp_path), Counter(), ParquetFile._unpack

    def unpack(file, group, path):
        unpacked[id(file), group] += 1
        stock(file, group, path)

    monkeypatch.setattr(ParquetFile, "_unpack", unpack)
    seen = []
    for batch in loader:
        seen += batch
        assert sum(path.stat().st_size for path in tmp_path.glob("cache/pieces/*")) <= 5 * WINDOW
    assert set(seen) == {tag for name in names for row, tag in enumerate(tags(name, 103)) if row not in bad}
    assert max(unpacked.values()) <= 2


def test_the_order_does_not_depend_on_the_cache_limit_and_a_small_dataset_is_shuffled_freely(tmp_path):
    data = [shard(tmp_path / name / "0.parquet", tags(name, rows)) for name, rows in {"a": 600, "b": 50}.items()]
    small, large = (loader_of(data, tmp_path, limit) for limit in (WINDOW, 100 * WINDOW))
    assert flat(small) == flat(large)
    assert [fields[5:] for fields in small.state_dict()["order"]["selection"]][1] == [1, 0, False]
    assert small.state_dict()["order"]["selection"][0][5] == 10


@pytest.mark.parametrize("rows", [200, 300], ids=["grows past the window", "over the window"])
@pytest.mark.parametrize("change", ["gains", "repairs"])
def test_a_large_dataset_that_gains_or_repairs_a_shard_resumes(tmp_path, rows, change):
    folder = shard(tmp_path / "a" / "0.parquet", tags("a", rows))
    shard(folder / "1.parquet", tags("b", 150))
    whole, stopped = list(loader_of(folder, tmp_path)), loader_of(folder, tmp_path)
    list(itertools.islice(stopped, 5))
    if change == "gains":
        shard(folder / "2.parquet", tags("c", 200), group_rows=25)
    else:
        shard(folder / "1.parquet", tags("b", 150), group_rows=25)
    resumed = loader_of(folder, tmp_path)
    resumed.load_state_dict(stopped.state_dict())
    rest = flat(resumed)
    assert [row for row in rest if row[0] != "c"] == flat(whole[5:])
    assert sorted(row for row in rest if row[0] == "c") == sorted(tags("c", 200 * (change == "gains")))
