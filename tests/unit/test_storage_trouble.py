"""Whole runs on storage that blocks, goes silent, loses files or cannot be written."""

import errno
import itertools
import json
import os
import random
import shutil
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import Image

from tests.support.data import chat, photo, tags, write, write_tar
from tests.support.jobs import read_lines
from tests.support.letters import Letters, dataset_of, flat, on_ranks, rows_file
from tests.support.mounts import blocked, mount_at, unmounted
from tests.support.servers import gs_bucket, s3_bucket, serving
from tests.unit.test_recovery import messages  # noqa: F401
from vlm_data_plugin import Config, DataLoader, Encoded, StreamError, open_dataset
from vlm_data_plugin.storage import remote


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    remote._filesystem.cache_clear()


class Pictures(Letters):
    """Decodes each image. A batch is the list of its rows' tags."""

    def encode(self, row):
        for media in row.media:
            Image.open(media.source).load()
        return Encoded([1], True, lambda: {"answer": row.texts()[-1].partition(":")[0]})


def photo_rows(folder, count, base=None):
    """Writes a.jsonl and a folder of photos. With `base`, the rows name their photos by URL."""
    (folder / "media").mkdir(parents=True)
    first = photo(folder / "media" / "a-0.jpg", (8, 8))
    paths = [first, *(shutil.copy(first, folder / "media" / f"{tag}.jpg") for tag in tags("a", count)[1:])]
    names = [f"{base}/media/{Path(path).name}" if base else str(path) for path in paths]
    return write(
        folder / "a.jsonl", [chat(tag, images=[name]) for tag, name in zip(tags("a", count), names, strict=True)]
    )


def pictures(data, folder, shuffle=False, **options):
    options.setdefault("cache_dir", str(folder / "cache"))
    return open_dataset(data, Pictures(), shuffle=shuffle, config=Config(**options))


def for_a_while(trouble, seconds):
    stack = ExitStack()
    stack.enter_context(trouble)
    threading.Timer(seconds, stack.close).start()


@pytest.mark.parametrize("files", ["media/*", "a.jsonl"])
def test_a_mount_that_blocks_for_many_row_timeouts_loses_no_row(tmp_path, messages, files):  # noqa: F811
    dataset = pictures(photo_rows(tmp_path, 400), tmp_path, row_timeout=0.8)
    batches = iter(DataLoader(dataset, workers=1, output_dir=tmp_path))
    seen = next(batches)
    for_a_while(blocked(tmp_path.glob(files)), 3)
    assert seen + flat(batches) == tags("a", 400)
    assert read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl") == []
    assert len(messages("Waiting for the storage")) == 1
    assert messages("Another takes over") == []


def test_a_mount_that_stays_blocked_stops_the_run_after_outage_timeout(tmp_path):
    dataset = pictures(photo_rows(tmp_path, 400), tmp_path, row_timeout=0.8, outage_timeout=1)
    batches = iter(DataLoader(dataset, workers=1))
    next(batches)
    with blocked(tmp_path.glob("media/*")), pytest.raises(StreamError, match=r"\(no answer in .*raise outage_timeout"):
        list(batches)


def test_one_file_that_blocks_is_a_bad_row(tmp_path):
    dataset = pictures(photo_rows(tmp_path, 8), tmp_path, row_timeout=0.5)
    with blocked([tmp_path / "media" / "a-5.jpg"]):
        assert len(list(DataLoader(dataset, workers=1, output_dir=tmp_path))) == 8
    assert [line["row"] for line in read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl")] == [5]


def test_a_server_that_never_answers_stops_all_ranks_before_their_group_times_out(tmp_path):
    def train(rank):
        dataset = pictures(data, tmp_path, cache_dir=str(tmp_path / f"cache{rank}"))
        return list(DataLoader(dataset, rank=rank, world_size=2, workers=1))

    with serving(tmp_path) as server, serving(tmp_path) as silent:
        data = photo_rows(tmp_path, 8, server.url)
        data.write_text(data.read_text().replace(f"{server.url}/media/a-5", f"{silent.url}/media/a-5"))
        silent.is_silent = True
        first, second = on_ranks(train, tmp_path, timeout=6)
    assert "To wait longer, raise the process group's timeout" in second
    assert first == f"Loading failed on rank 1. {second}"


def test_a_resumed_run_waits_for_a_small_folder_that_is_still_away(tmp_path):
    data, rare = photo_rows(tmp_path, 60), mount_at(tmp_path / "rare")
    for name in "a-5.jpg", "a-50.jpg":
        (tmp_path / "media" / name).rename(rare / name)
        data.write_text(data.read_text().replace(f"media/{name}", f"rare/{name}"))

    def loader():
        return DataLoader(pictures(data, tmp_path, in_process=True, outage_timeout=0), output_dir=tmp_path)

    with loader() as first:
        seen = flat(itertools.islice(first, 10))
    with unmounted(rare), loader() as second:
        second.load_state_dict(first.state_dict())
        with pytest.raises(StreamError, match=r"rare/a-5\.jpg worked earlier"):
            seen.extend(tag for batch in second for tag in batch)
    with loader() as third:
        third.load_state_dict(second.state_dict())
        assert seen + flat(third) == tags("a", 60)


def test_an_outage_of_the_output_folder_loses_no_ledger_line(tmp_path):
    output = mount_at(tmp_path / "mount") / "output"
    with DataLoader(dataset_of(rows_file(tmp_path, 6, bad=[2]), shuffle=False), output_dir=output) as loader:
        batches = iter(loader)
        next(batches)
        with unmounted(tmp_path / "mount"):
            assert len(list(batches)) == 5
        list(loader)
    assert [line["epoch"] for line in read_lines(output / "vlm_stream" / "rows-rank0.jsonl")] == [0, 1]
    assert json.loads((output / "vlm_stream" / "summary.json").read_text())["train"]["skipped"] == 2


def test_ledger_lines_that_are_never_written_are_logged(tmp_path, messages):  # noqa: F811
    output = mount_at(tmp_path / "mount") / "output"
    loader = DataLoader(dataset_of(rows_file(tmp_path, 6, bad=[2]), shuffle=False), output_dir=output)
    batches = iter(loader)
    next(batches)
    with unmounted(tmp_path / "mount"), loader:
        list(batches)
    (message,) = messages("could not be added")
    assert json.loads(message.splitlines()[1])["row"] == 2


@pytest.mark.parametrize(("shuffle", "batch_size", "rows"), [(True, 1, 1200), (False, 1, 1200), (True, 2, 6000)])
def test_when_every_unread_file_vanishes_the_run_stops_within_15_steps(tmp_path, shuffle, batch_size, rows):
    loader = DataLoader(pictures(photo_rows(tmp_path, rows), tmp_path, shuffle, in_process=True), batch_size)
    batches = iter(loader)
    for tag in set(tags("a", rows)) - set(flat(itertools.islice(batches, 1000))):
        (tmp_path / "media" / f"{tag}.jpg").unlink()
    with pytest.raises(StreamError, match=r"of the latest \d+ rows drawn from .* were unusable"):
        list(itertools.islice(batches, 15))
    assert 1000 <= loader.state_dict()["step"] < 1015


def test_a_download_from_google_may_take_longer_than_the_read_timeout(tmp_path, monkeypatch):
    pytest.importorskip("google.auth")
    monkeypatch.setattr(remote, "_READ_SECONDS", 0.3)
    monkeypatch.setattr(remote, "_LEAST_BYTES", 1)
    write(tmp_path / "a.jsonl", [chat("a-0")])
    with gs_bucket(tmp_path) as server:
        server.faults = ["drip"] * 9
        assert len(pictures("gs://data/a.jsonl", tmp_path)) == 1
        assert server.requests == {"a.jsonl": 1}


def test_a_refusal_from_google_is_named_and_not_retried_for_long(tmp_path):
    pytest.importorskip("google.auth")
    write(tmp_path / "a.jsonl", [chat("a-0")])
    with gs_bucket(tmp_path) as server:
        server.status = 403
        with pytest.raises(StreamError, match=r"gs://data/a\.jsonl cannot be opened: .*access was refused \(403\)"):
            pictures("gs://data/a.jsonl", tmp_path)


def test_one_failed_look_up_of_credentials_in_a_worker_changes_nothing(tmp_path):
    from botocore.session import Session

    data, rank, stock = photo_rows(tmp_path / "bucket", 4, "s3://data"), os.getpid(), Session.get_credentials

    def fail_once_in_a_worker(session):
        if os.getpid() != rank and not (tmp_path / "failed").exists():
            return (tmp_path / "failed").touch()
        return stock(session)

    with s3_bucket(tmp_path / "bucket") as environment, patch.dict(os.environ, environment):
        # No file is fetched before the fork, so the worker does the first look-up.
        dataset = pictures(data, tmp_path, max_bad_fraction=1)
        with patch.object(Session, "get_credentials", fail_once_in_a_worker):
            assert flat(DataLoader(dataset, workers=1)) == tags("a", 4)
    assert (tmp_path / "failed").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_two_users_share_a_cache_dir():
    with tempfile.TemporaryDirectory() as name, serving(folder := Path(name)) as server:
        folder.chmod(0o755)
        (folder / "cache").mkdir()
        (folder / "cache").chmod(0o1777)
        data = photo_rows(folder, 3, server.url)
        assert flat(DataLoader(pictures(data, folder, in_process=True))) == tags("a", 3)
        os.seteuid(65534)
        try:
            assert flat(DataLoader(pictures(data, folder, in_process=True))) == tags("a", 3)
        finally:
            os.seteuid(0)
        assert (folder / "cache" / "user-65534").stat().st_mode & 0o077 == 0


def turn_read_only(monkeypatch, folder):
    def refusing(stock):
        def refuse(path, *args, **kwargs):
            if str(path).startswith(str(folder)):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return stock(path, *args, **kwargs)

        return refuse

    for name in "open", "utime", "unlink", "replace":
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def test_downloads_go_on_when_the_cache_turns_read_only(tmp_path, monkeypatch, messages):  # noqa: F811
    with serving(tmp_path) as server:
        dataset = pictures(photo_rows(tmp_path, 5, server.url), tmp_path, in_process=True)
        turn_read_only(monkeypatch, tmp_path / "cache")
        assert flat(DataLoader(dataset)) == tags("a", 5)
    assert len(messages("cannot be written (Read-only file system), so new files are not cached")) == 1


def test_an_index_that_cannot_be_written_names_the_cache_and_the_remedy(tmp_path, monkeypatch):
    write_tar(tmp_path / "media.tar", {"0.jpg": Path(photo(tmp_path / "0.jpg")).read_bytes()})
    data = write(tmp_path / "a.jsonl", [chat("a-0", images=["0.jpg"]), chat("a-1", images=["media.tar/0.jpg"])])
    dataset = pictures(data, tmp_path, in_process=True, outage_timeout=0)
    turn_read_only(monkeypatch, tmp_path / "cache")
    with pytest.raises(StreamError, match=rf"The cache in {tmp_path}/cache cannot be written \(Read-only.*cache_dir"):
        list(DataLoader(dataset))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_cache_with_no_locks_works(tmp_path, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    assert flat(DataLoader(pictures(photo_rows(tmp_path, 3), tmp_path, in_process=True))) == tags("a", 3)


def test_a_full_cache_disk_evicts_files(tmp_path, monkeypatch):
    def open_on_a_small_disk(path, mode):
        if str(path).startswith(str(tmp_path)) and len(list(tmp_path.glob("cache/pieces/*.jpg"))) >= 6:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(path, mode)

    monkeypatch.setattr("fsspec.implementations.http.open", open_on_a_small_disk, raising=False)
    monkeypatch.setattr("vlm_data_plugin.media.finding.Remote.start", lambda remote: None)
    with serving(tmp_path) as server:
        dataset = pictures(photo_rows(tmp_path, 20, server.url), tmp_path, in_process=True)
        assert flat(DataLoader(dataset)) == tags("a", 20)
    assert max(map(os.path.getmtime, tmp_path.glob("cache/pieces/*.jpg"))) > time.time() - 1
    assert set(server.requests.values()) <= {1, 2}


def test_the_drafts_of_a_killed_run_are_removed(tmp_path):
    data = rows_file(tmp_path, 3)
    pictures(data, tmp_path)
    (index,) = tmp_path.glob("cache/indexes/*")
    index.rename(f"{index}.0a1b2c3d.part")
    for name, age in ("abandoned.part", 10**6), ("live.part", 0):
        (index.parent / name).touch()
        os.utime(index.parent / name, (time.time() - age,) * 2)
    pictures(data, tmp_path)
    assert set(os.listdir(index.parent)) == {index.name, "live.part"}


def test_a_record_in_a_tar_file_has_the_size_limit(tmp_path, monkeypatch):
    for module in "json_file", "tar_shard":
        monkeypatch.setattr(f"vlm_data_plugin.sources.{module}.MOST_RECORD_BYTES", 1000, raising=False)
    records = {f"{n}.json": json.dumps(chat(f"a-{n}") | {"note": "x" * 1000 * n}).encode() for n in range(2)}
    dataset = pictures(write_tar(tmp_path / "a.tar", records), tmp_path, in_process=True)
    assert flat(DataLoader(dataset, output_dir=tmp_path)) == ["a-0", "a-0"]
    assert [line["reason"] for line in read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl")] == ["too large"]


@pytest.mark.parametrize("batch_size", [pytest.param(1, marks=pytest.mark.slow), 16, 512])
def test_a_million_rows_of_which_4_percent_are_bad_never_stop_the_run(tmp_path, batch_size):
    from vlm_data_plugin.rows.policy import RecentRows, why_split_stops_the_run
    from vlm_data_plugin.rows.stats import RowStats

    dataset, chance = dataset_of(rows_file(tmp_path, 1)), random.Random(batch_size)
    name, total, recent = dataset.components[0].name, RowStats(), RecentRows()
    for _ in range(10**6 // batch_size):
        step = RowStats(rows=batch_size)
        step.skipped["missing media"] = sum(chance.random() < 0.04 for _ in range(batch_size))
        total.rows, total.skipped = total.rows + batch_size, total.skipped + step.skipped
        recent.add(RowStats(datasets={name: step}))
        assert why_split_stops_the_run(dataset.policies, RowStats(datasets={name: total}), recent=recent) is None
