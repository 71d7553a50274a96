"""What a run reads from a server is what the server has, and what it keeps in the cache is private."""

import json
import os
import shutil
import stat
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import write, write_tar
from tests.support.servers import s3_bucket, serving
from tests.unit.test_sources import read_all
from tests.unit.test_storage import hurried  # noqa: F401
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.media.finding import MediaFinder, fetched
from vlm_data_plugin.sources.files import Files
from vlm_data_plugin.storage.cache import Cache

VALIDATORS = ["ETag", "Last-Modified", None]


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as server:
        yield server


def export(folder, word, time):
    """The same names and sizes each time. `time` may be None, for now."""
    write(folder / "a.jsonl", [{"word": word}])
    pq.write_table(pa.Table.from_pylist([{"word": word}] * 2), folder / "a.parquet", row_group_size=1)
    write_tar(folder / "a.tar", {"0.json": json.dumps({"word": word}).encode(), "0.png": word.encode()})
    (folder / "a.png").write_text(word)
    for path in folder.iterdir():
        os.utime(path, time and (time, time))


def content_of(found):
    source = fetched(found)
    return source.decode() if isinstance(source, bytes) else Path(source).read_text()


def words_of_a_run(url, folder):
    cache = Cache(str(folder / "cache"))
    finder, sources = MediaFinder(cache), [Files([f"{url}/a.{each}"], cache) for each in ("jsonl", "parquet", "tar")]
    media = [(f"{url}/a.png", ""), (f"{url}/a.tar/0.png", ""), ("0.png", sources[-1].home(0))] * 2
    return {source.read(0)["word"] for source in sources} | {content_of(finder.find(n, [home])) for n, home in media}


@pytest.mark.parametrize("validator", VALIDATORS)
@pytest.mark.parametrize("times", [(1000, 2000), (None, None)], ids=["old", "just written"])
def test_a_later_run_sees_the_new_export(tmp_path, server, validator, times):
    server.validator = validator
    for word, time in zip(("dog", "cat"), times, strict=True):
        export(server.folder, word, time)
        assert words_of_a_run(server.url, tmp_path) == {word}


@pytest.mark.parametrize("validator", VALIDATORS)
def test_each_run_asks_once_and_downloads_again_only_without_a_version(tmp_path, server, validator):
    server.validator = validator
    export(server.folder, "dog", 1000)
    for _ in range(2):
        cache = Cache(str(tmp_path / "cache"))
        assert read_all(Files([f"{server.url}/a.jsonl"], cache)) == [{"word": "dog"}]
        finder = MediaFinder(cache)
        finder.fetch(f"{server.url}/a.tar")  # the first fetch also tells whether the server is up
        assert {content_of(finder.find(f"{server.url}/a.png", [])) for _ in range(3)} == {"dog"}
    assert (server.heads["a.png"], server.heads["a.jsonl"]) == (2, 2)
    assert server.requests["a.png"] == server.requests["a.jsonl"] == (1 if validator else 2)


def test_a_later_run_sees_the_new_export_on_s3(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    export(tmp_path / "served", "dog", None)
    with s3_bucket(tmp_path / "served") as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert words_of_a_run("s3://data", tmp_path) == {"dog"}
        export(tmp_path / "served", "cat", None)
        client = pytest.importorskip("boto3").client("s3")
        for path in (tmp_path / "served").iterdir():
            client.put_object(Bucket="data", Key=path.name, Body=path.read_bytes())
        assert words_of_a_run("s3://data", tmp_path) == {"cat"}


@pytest.mark.parametrize("name", ["a.parquet", "a.tar"])
@pytest.mark.parametrize("validator", VALIDATORS[:2])
def test_a_file_that_is_replaced_during_a_run_stops_it_and_one_that_is_touched_does_not(
    tmp_path, server, name, validator
):
    server.validator = validator
    export(server.folder, "dog", 1000)
    source = Files([f"{server.url}/{name}"], Cache(str(tmp_path / "cache")))
    export(server.folder, "dog", 2000)
    assert source.read(0)["word"] == "dog"
    export(server.folder, "cat", 3000)
    with pytest.raises(StreamError, match=f"{name} was rewritten during the run"):
        source.read(len(source) - 1)


def test_a_json_file_that_is_exported_again_during_a_run_stops_it(tmp_path, server, monkeypatch):
    monkeypatch.setattr("vlm_data_plugin.sources.json_file._CHECK_SECONDS", 0)
    export(server.folder, "dog", 1000)
    source = Files([f"{server.url}/a.jsonl"], Cache(str(tmp_path / "cache")))
    export(server.folder, "cat", 2000)
    with pytest.raises(StreamError, match="was rewritten during the run"):
        source.read(0)


def test_the_media_of_a_shard_that_is_replaced_after_its_record_was_read_stops_the_run(tmp_path, server):
    export(server.folder, "dog", 1000)
    source = Files([f"{server.url}/a.tar"], cache := Cache(str(tmp_path / "cache")))
    found = MediaFinder(cache).find(source.read(0)["images"][0], [source.home(0)])
    export(server.folder, "cat", 2000)
    with pytest.raises(StreamError, match="was rewritten during the run"):
        fetched(found)


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_members_of_a_shard_come_before_files_of_the_same_name(tmp_path, server, is_remote):
    export(server.folder, "dog", 1000)
    for name in "0.png", "1.png":
        (tmp_path / name).write_text("cat")
    address = f"{server.url}/a.tar?token=x" if is_remote else str(server.folder / "a.tar")
    source = Files([address], cache := Cache(str(tmp_path / "cache")))
    found = [MediaFinder(cache).find(name, [str(tmp_path), source.home(0)]) for name in ("0.png", "1.png")]
    assert list(map(content_of, found)) == ["dog", "cat"]


@pytest.mark.parametrize("usual_is_writable", [True, False])
def test_a_cache_folder_that_we_choose_is_private_even_after_it_is_deleted(tmp_path, monkeypatch, usual_is_writable):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path) if usual_is_writable else "/dev/null")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = tmp_path / ("vlm-stream" if usual_is_writable else f"vlm-stream-{os.getuid()}")
    folder.mkdir(0o755)  # as an earlier version left it
    cache = Cache()
    for key in "ab":
        assert cache.evictable(key, "", Path.touch).parents[1] == folder
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        shutil.rmtree(folder)


def test_a_temporary_folder_of_another_user_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("os.geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StreamError, match=r"it belongs to another user.*Set cache_dir"):
        Cache().evictable("a", "", Path.touch)
