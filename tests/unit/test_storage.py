"""Parquet, archives and URLs."""

import base64
import os
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import write, write_tar
from tests.support.servers import s3_bucket, serving
from tests.unit.test_sources import opened, read_all
from vlm_data_plugin.errors import BadRow, MissingMedia, StreamError
from vlm_data_plugin.log import logger
from vlm_data_plugin.media import finding
from vlm_data_plugin.media.finding import MediaFinder, fetched
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.files import Files, files_at
from vlm_data_plugin.sources.parquet_file import ParquetFile
from vlm_data_plugin.storage import cache, outages, remote
from vlm_data_plugin.storage.cache import Cache

ROWS = [{"n": number, "image": os.urandom(20_000)} for number in range(60)]


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(outages, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(remote, "_READ_SECONDS", 1)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    remote._filesystem.cache_clear()


@pytest.fixture
def served(tmp_path):
    (folder := tmp_path / "served").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=20)
    (folder / "猫 1.jpg").write_bytes(b"pixels" * 1000)
    return folder


def fetch(url, folder):
    return Path(outages.with_retries(lambda: fetched(MediaFinder(Cache(str(folder))).find(url, [""])))).read_bytes()


def test_a_row_group_is_decoded_once(served):
    with patch.object(ParquetFile, "_unpack", autospec=True, side_effect=ParquetFile._unpack) as unpack:
        source, order = opened(served / "a.parquet"), [row * 7 % 60 for row in range(60)]
        assert [source.read(row) for row in order] == [ROWS[row] for row in order]
    assert unpack.call_count == 3


def test_a_shuffle_by_blocks_has_every_row_and_few_blocks_at_a_time():
    order = [replace(Subset.of(1005), block=10, blocks_at_once=4).shuffled(index, key=5) for index in range(1005)]
    assert sorted(order) == list(range(1005)) != order
    assert all(len({row // 10 for row in order[start : start + 40]}) == 4 for start in range(0, 1000, 40))


def test_a_cut_parquet_file_is_named(served):
    os.truncate(served / "a.parquet", 5000)
    with pytest.raises(StreamError, match=r"a\.parquet is not a whole parquet file"):
        opened(served / "a.parquet")


def test_a_shard_pairs_records_with_their_media(tmp_path):
    members = {"x/1.json": b"{}", "x/1.jpg": b"a", "x/._1.jpg": b"", "2.b.png": b"b", "2.a.png": b"a"}
    members |= {"2.json": b'{"images": ["a.png", "2.b.png"]}', "3.jpg": b"c"}
    source = opened(write_tar(tmp_path / "a.tar", members))
    assert [source.read(0), source.read(1)] == [{"images": ["x/1.jpg"]}, {"images": ["2.a.png", "2.b.png"]}]
    with pytest.raises(BadRow, match=r"no \.json member, only 3\.jpg"):
        source.read(2)


@pytest.mark.parametrize("name", ["media.tar", "media.ZIP"])
def test_media_is_read_inside_an_archive(tmp_path, served, name):
    write_tar(served / "media.tar", {"./other": bytes(3 * 10**6), "./b/猫.jpg": b"cat"})
    with zipfile.ZipFile(served / "media.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("b/猫.jpg", b"cat")
    finder, before = MediaFinder(Cache(str(tmp_path))), list(served.iterdir())
    assert finder.find(f"{name}/b/猫.jpg", [str(served)]) == b"cat"
    with pytest.raises(MissingMedia, match=f"{name}/dog.jpg"):
        finder.find(f"{name}/dog.jpg", [str(served)])
    assert list(served.iterdir()) == before
    with serving(served) as server:
        assert fetch(f"{server.url}/{name}/b/猫.jpg", tmp_path) == b"cat"
        assert server.bytes_sent < 2 * 10**6


def test_remote_parquet_is_read_by_ranges(tmp_path, served):
    with serving(served, faults=["short", "error"]) as server:
        assert Files([f"{server.url}/a.parquet"], Cache(str(tmp_path))).read(59) == ROWS[59]
        assert server.bytes_sent < (served / "a.parquet").stat().st_size * 0.7


@pytest.mark.parametrize("fault", ["error", "short", "hang up", "stall"])
def test_a_transient_fault_is_retried(tmp_path, served, fault):
    with serving(served, faults=[fault]) as server:
        assert fetch(f"{server.url}/猫 1.jpg", tmp_path) == b"pixels" * 1000


@pytest.mark.parametrize(
    ("name", "faults", "reason"), [("gone.jpg", [], "missing media"), ("a.parquet", ["error"] * 9, "I/O error")]
)
def test_a_lasting_fault_is_a_bad_row_that_shows_no_credentials(tmp_path, served, name, faults, reason):
    with serving(served, faults=faults) as server, pytest.raises(BadRow) as caught:
        fetch(f"{server.url.replace('//', '//me:secret@')}/{name}?signature=secret", tmp_path)
    assert (caught.value.reason, caught.value.media) == (reason, f"{server.url}/{name}")
    assert "secret" not in repr(caught.value)


def test_the_debug_log_traces_retries_and_builds_and_shows_no_credentials(tmp_path, served, monkeypatch, caplog):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level("DEBUG", logger.name)
    write(served / "a.jsonl", [{"n": 0}])
    write_tar(served / "a.tar", {"0.json": b"{}"})
    with serving(served, faults=["error"] * 2) as server:
        base = server.url.replace("//", "//me:secret@")
        urls = [f"{base}/a.{kind}?signature=secret" for kind in ("parquet", "jsonl", "tar")]
        source = Files(urls, Cache(str(tmp_path)))
        read_all(source)
        messages = list(caplog.messages)
        read_all(source)
    assert caplog.messages == messages  # ordinary rows add nothing
    assert all(word in caplog.text for word in ("Retrying", "Cache miss", "row group 2"))
    assert "secret" not in " ".join(messages)


def test_a_download_over_the_limit_is_refused(tmp_path, served, monkeypatch):
    monkeypatch.setattr(finding, "MOST_MEDIA_BYTES", 1000)
    with serving(served) as server, pytest.raises(BadRow, match="over the limit"):
        fetch(f"{server.url}/a.parquet", tmp_path)
    assert not list(tmp_path.glob("pieces/*.parquet*"))


def test_the_cache_stays_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_IN_USE_SECONDS", 0)
    for number in range(100):
        latest = Cache(str(tmp_path), 10_000).evictable(str(number), "", lambda path: path.write_bytes(bytes(1000)))
    assert latest.exists()
    assert sum(path.stat().st_size for path in tmp_path.glob("pieces/*")) <= 10_000


def test_a_folder_on_s3(tmp_path, served):
    write(served / "rows" / "0.jsonl", [{"n": 0}])
    write(served / "rows" / "1.json", [{"n": 1}])
    with s3_bucket(served) as environment, patch.dict(os.environ, environment):
        assert read_all(Files(files_at("s3://data/rows"), Cache(str(tmp_path)))) == [{"n": 0}, {"n": 1}]
        assert Files(["s3://data/a.parquet"], Cache(str(tmp_path))).read(33) == ROWS[33]
        assert fetch("s3://data/猫 1.jpg", tmp_path) == b"pixels" * 1000
        with pytest.raises(MissingMedia, match=r"s3://data/gone\.jpg"):
            fetch("s3://data/gone.jpg", tmp_path)


@pytest.mark.parametrize("acl", ["public-read", "private"])
def test_without_credentials_a_public_bucket_is_read(tmp_path, served, acl):
    write(served / "a.jsonl", [{"n": 0}])
    with s3_bucket(served, acl=acl) as environment:
        anonymous = {name: value for name, value in environment.items() if "ACCESS_KEY" not in name}
        with patch.dict(os.environ, anonymous | {"HOME": str(tmp_path)}, clear=True):
            if acl == "private":
                with pytest.raises(StreamError, match=r"s3://data/a\.jsonl cannot be opened: .*Set up credentials"):
                    Files(["s3://data/a.jsonl"], Cache(str(tmp_path)))
            else:
                assert read_all(Files(["s3://data/a.jsonl"], Cache(str(tmp_path)))) == [{"n": 0}]
                assert fetch("s3://data/猫 1.jpg", tmp_path) == b"pixels" * 1000


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar"])
def test_media_beside_a_file_gets_its_password_and_no_message_does(tmp_path, served, name):
    write(served / "a.jsonl", [{"n": 0}])
    write_tar(served / "a.tar", {"0.json": b"{}", "猫 1.jpg": b"pixels" * 1000})
    finder = MediaFinder(Cache(str(tmp_path)))
    with serving(served) as server:
        server.authorization = f"Basic {base64.b64encode(b'me:s@cret').decode()}"
        source = Files([f"{server.url.replace('//', '//me:s%40cret@')}/{name}"], Cache(str(tmp_path)))
        assert Path(fetched(finder.find("猫 1.jpg", [source.home(0)]))).read_bytes() == b"pixels" * 1000
        with pytest.raises(MissingMedia) as caught:
            fetched(finder.find("gone.jpg", [source.home(0)]))
    assert "cret" not in f"{caught.value!r} {source.locate(0)}"


def test_a_zip_with_unflagged_utf8_names(tmp_path):
    name = "图片/猫.jpg".encode()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("x" * len(name), b"pixels")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"x" * len(name), name))
    assert MediaFinder(Cache(str(tmp_path))).find("a.zip/图片/猫.jpg", [str(tmp_path)]) == b"pixels"
