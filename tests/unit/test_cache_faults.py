"""Bad downloads, and a cache that is deleted, full or swept while it is in use."""

import errno
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.support.data import photo, write, write_tar
from tests.support.servers import serving
from tests.unit.test_outages import dataset_with, load
from tests.unit.test_sources import opened, read_all
from tests.unit.test_storage import fetch, hurried  # noqa: F401
from vlm_data_plugin import DataLoader
from vlm_data_plugin.errors import BadRow, Outage, Reason, StreamError
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.sources.files import Files, files_at
from vlm_data_plugin.storage import archive, cache, outages, remote
from vlm_data_plugin.storage.cache import Cache

ROWS = [{"n": number} for number in range(10)]


@pytest.fixture
def server(tmp_path):
    write(tmp_path / "served" / "a.jsonl", ROWS)
    photo(tmp_path / "served" / "a.jpg")
    with serving(tmp_path / "served") as server:
        yield server


def remote_rows(url, folder):
    return read_all(Files([url], Cache(str(folder / "cache"))))


@pytest.mark.parametrize("fault", ["page", "no length"])
def test_a_bad_download_is_fetched_again(tmp_path, server, fault):
    server.faults = [fault]
    assert load(dataset_with([f"{server.url}/a.jpg"], tmp_path), 0) == [(96, 64)]
    assert remote_rows(f"{server.url}/a.jsonl", tmp_path) == ROWS
    # A photo that has been downloaded whole is also read as a witness.
    assert server.requests == {"a.jpg": 2 if fault == "page" else 3, "a.jsonl": 2}


@pytest.mark.parametrize(("fault", "cause"), [("page", "sent a web page"), ("no length", "sent 45 of its 90 bytes")])
def test_a_download_that_stays_bad_spoils_no_later_try(tmp_path, server, fault, cause):
    server.faults = [fault] * 9
    dataset = dataset_with([f"{server.url}/a.jpg"], tmp_path)
    with pytest.raises(BadRow, match=f"{server.url}/a.jpg"):
        load(dataset, 0)
    with pytest.raises(StreamError, match=rf"a\.jsonl cannot be opened: .*{cause}"):
        remote_rows(f"{server.url}/a.jsonl", tmp_path)
    server.faults = []
    assert load(dataset, 0) == [(96, 64)]
    assert remote_rows(f"{server.url}/a.jsonl", tmp_path) == ROWS


def test_a_broken_file_on_a_disk_is_never_removed(tmp_path):
    (tmp_path / "a.jpg").write_text("<html>")
    with pytest.raises(BadRow, match="cannot be decoded"):
        load(dataset_with([tmp_path / "a.jpg"], tmp_path), 0)
    assert (tmp_path / "a.jpg").read_text() == "<html>"


@pytest.mark.slow
def test_a_server_that_drips_is_given_up(tmp_path, server, monkeypatch):
    monkeypatch.setattr(remote, "_READ_SECONDS", 0.3)
    server.faults = ["drip"] * 9
    with pytest.raises(BadRow, match=r"a\.jpg arrives too slowly") as caught:
        fetch(f"{server.url}/a.jpg", tmp_path)
    assert caught.value.reason == Reason.IO_ERROR


@pytest.mark.slow
def test_a_server_without_ranges_is_named_before_the_file_has_come(tmp_path, server):
    with (server.folder / "a.parquet").open("wb") as file:
        file.truncate(64 * 2**20)
    server.takes_ranges = False
    with pytest.raises(StreamError, match=r"a\.parquet ignores range requests"):
        remote_rows(f"{server.url}/a.parquet", tmp_path)
    assert server.bytes_sent < 16 * 2**20  # what the sockets hold


def test_urls_that_differ_in_their_query_share_a_download_only_if_it_is_a_signature(tmp_path, server):
    for part in 1, 2:
        os.utime(write(server.folder / f"b.jsonl{part}", [{"n": part}]), (0, 0))  # with the same size and ETag
    for part, signature in (1, "a"), (2, "a"), (2, "b"):
        url = f"{server.url}/b.jsonl?part={part}&X-Amz-Signature={signature}"
        assert remote_rows(url, tmp_path) == [{"n": part}]
    assert server.requests == {"b.jsonl1": 1, "b.jsonl2": 1}


def test_the_cache_is_deleted_during_a_build(tmp_path):
    deletions = [True]

    def build(path):
        if deletions and deletions.pop():
            shutil.rmtree(tmp_path / "cache")
        path.write_text("whole")

    assert Cache(str(tmp_path / "cache")).evictable("a", "", build).read_text() == "whole"
    deletions += [True] * 3
    with pytest.raises(StreamError, match="keeps being deleted"):
        Cache(str(tmp_path / "cache")).evictable("b", "", build)


def test_a_download_is_deleted_between_fetching_and_decoding(tmp_path, server):
    dataset, paths = dataset_with([f"{server.url}/a.jpg"], tmp_path), []

    def decode(path):
        if not paths:
            os.unlink(path)
        paths.append(path)
        return open_image(path)

    dataset.encoder.decode = decode
    assert load(dataset, 0) == [(96, 64)]


def test_a_download_is_deleted_before_the_collator_reads_it(tmp_path, server):
    dataset = dataset_with([f"{server.url}/a.jpg"], tmp_path)

    def collate(rows):
        if not (tmp_path / "deleted").exists():
            (tmp_path / "deleted").touch()
            shutil.rmtree(tmp_path / "cache")
        return [open_image(path).size for row in rows for path in row["paths"]]

    assert list(DataLoader(dataset, 1, collate, workers=1)) == [[(96, 64)]]


def test_the_cache_is_deleted_just_before_an_index_is_opened(tmp_path, monkeypatch):
    source, connect = opened(write_tar(tmp_path / "a.tar", {"0.json": b'{"n": 0}'})), sqlite3.connect

    def connect_too_late(*args, **kwargs):
        monkeypatch.setattr(sqlite3, "connect", connect)
        shutil.rmtree(tmp_path / "cache")
        return connect(*args, **kwargs)

    monkeypatch.setattr(sqlite3, "connect", connect_too_late)
    with pytest.raises(Outage):  # the task then runs again
        outages.with_retries(lambda: source.read(0))
    assert source.read(0) == {"n": 0}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_named_for_a_download(tmp_path, server, monkeypatch, code):
    def full(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fsspec.implementations.http.open", full, raising=False)
    with pytest.raises(
        StreamError, match=rf"The cache in {tmp_path} cannot be written .*{os.strerror(code)}.*cache_dir"
    ):
        fetch(f"{server.url}/a.jpg", tmp_path)
    assert not list(tmp_path.glob("pieces/*.jpg*"))


def test_a_full_disk_is_named_for_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_SCHEMA", f"PRAGMA max_page_count = 1; {archive._SCHEMA}")
    with pytest.raises(StreamError, match=r"cannot be written \(No space left"):
        opened(write_tar(tmp_path / "a.tar", {"0.json": b"{}"}))


def test_a_sweep_spares_locks_and_drafts_until_they_are_long_abandoned(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_IN_USE_SECONDS", 0)
    (pieces := tmp_path / "pieces").mkdir()
    for name in "live.lock", "live.part", "dead.part", "piece":
        (pieces / name).write_bytes(bytes(100))
    os.utime(pieces / "dead.part", (0, 0))
    Cache(str(tmp_path), limit=1).evictable("a", "", lambda path: path.write_bytes(bytes(100)))
    assert sorted(os.listdir(pieces)) == ["live.lock", "live.part"]


def test_an_old_version_is_removed_without_listing_the_cache_for_every_file(tmp_path, monkeypatch):
    old = Cache(str(tmp_path)).derived("0", "old", ".index", Path.touch)
    os.utime(old, (0, 0))
    listings, later = [], Cache(str(tmp_path))
    monkeypatch.setattr(Path, "iterdir", lambda path, stock=Path.iterdir: listings.append(path) or stock(path))
    paths = {later.derived(str(number), "new", ".index", Path.touch) for number in range(5)}
    assert (set(tmp_path.glob("indexes/*")), len(listings)) == (paths, 1)


def test_a_pipe_in_place_of_a_file_is_named(tmp_path):
    source = opened(path := write(tmp_path / "rows" / "a.jsonl", ROWS))
    path.unlink()
    for pipe in path, tmp_path / "a.jpg":
        os.mkfifo(pipe)
    for use in lambda: source.read(0), lambda: opened(path), lambda: opened(Path(*files_at(str(path.parent)))):
        with pytest.raises(StreamError, match=r"a\.jsonl is a pipe or a device"):
            use()
    with pytest.raises(BadRow, match=r"a\.jpg is a pipe or a device"):
        load(dataset_with([tmp_path / "a.jpg"], tmp_path), 0)


@pytest.mark.slow
def test_remote_shards_are_indexed_side_by_side_and_keep_their_order(tmp_path, server, capsys):
    shards = [write_tar(server.folder / f"{n}.tar", {"0.json": b'{"n": %d}' % n}) for n in range(10)]
    server.delay = 0.3
    source = Files([f"{server.url}/{shard.name}" for shard in shards], Cache(str(tmp_path)))
    server.delay = 0
    assert server.most_at_once > 1
    assert "10/10" in capsys.readouterr().err
    assert read_all(source) == ROWS
    assert source.fingerprint == Files(list(map(str, shards)), Cache(str(tmp_path))).fingerprint
