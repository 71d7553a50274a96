"""Storage that is away, against files that are missing or broken."""

import builtins
import errno
import multiprocessing
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.data import chat, photo, write, write_parquet, write_shard
from tests.support.servers import serving
from tests.unit.test_storage import hurried  # noqa: F401
from vlm_data_plugin import Config, DataLoader, Encoded, Encoder, StreamError, open_dataset
from vlm_data_plugin.errors import BadRow, MissingMedia, Outage, Reason
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.finding import MediaFinder, fetched
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.storage import outages
from vlm_data_plugin.storage.cache import Cache


class Sizes(Encoder):
    """A row's features are the sizes of its images. `decode` can be replaced, to meddle at that moment."""

    limit = 64
    decode = staticmethod(open_image)

    def encode(self, row):
        sizes = [self.decode(media.source).size for media in row.media]
        return Encoded([1], True, lambda: {"sizes": sizes, "paths": [str(media.source) for media in row.media]})


def dataset_at(data, folder, **options):
    return open_dataset(data, Sizes(), shuffle=False, config=Config(cache_dir=str(folder / "cache"), **options))


def dataset_with(images, folder, **options):
    rows = [chat(f"a-{number}", images=[str(image)]) for number, image in enumerate(images)]
    return dataset_at(write(folder / "a.jsonl", rows), folder, **options)


def load(dataset, position):
    return dataset.load(dataset.sampler.row_at(0, position), 0, position, LoadOptions()).features["sizes"]


@pytest.fixture
def mount(tmp_path):
    for name in "a/0.jpg", "a/1.jpg", "a/2.jpg", "b/0.jpg":
        (path := tmp_path / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
        photo(path)
    return tmp_path / "mount"


def unavailable(where, fault=".*"):
    return pytest.raises(Outage, match=rf"^{where}\S* worked earlier, but its storage is now unavailable \({fault}\)")


def fail_on(monkeypatch, module, name, is_failing, code=errno.EIO):
    stock = getattr(module, name)

    def failing(path, *args, **kwargs):
        if is_failing(str(path)):
            raise OSError(code, os.strerror(code))
        return stock(path, *args, **kwargs)

    monkeypatch.setattr(module, name, failing)


@pytest.mark.parametrize("fault", ["is gone", "is empty"])
def test_a_folder_that_is_away_is_an_outage_even_for_a_sub_folder_not_yet_seen(tmp_path, mount, fault):
    dataset = dataset_with([mount / "a/0.jpg", mount / "b/0.jpg"], tmp_path)
    mount.rename(tmp_path / "away")
    if fault == "is empty":
        mount.mkdir()
    with unavailable(mount):
        load(dataset, 1)
    (tmp_path / "away").rename(mount)
    assert load(dataset, 1) == [(96, 64)]


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_a_mount_that_gives_errors_is_an_outage(tmp_path, mount, monkeypatch, code):
    dataset = dataset_with([mount / "a/0.jpg", mount / "b/0.jpg"], tmp_path)
    for module, name in (os, "stat"), (builtins, "open"):
        fail_on(monkeypatch, module, name, lambda path: path.startswith(str(mount)), code)
    with unavailable(mount, os.strerror(code)):
        load(dataset, 1)


def test_an_io_error_is_the_files_own_while_its_neighbours_read(tmp_path, mount, monkeypatch):
    dataset = dataset_with([mount / "a/0.jpg", mount / "a/1.jpg"], tmp_path)
    fail_on(monkeypatch, builtins, "open", lambda path: path.endswith("1.jpg"))
    with pytest.raises(BadRow) as caught:
        load(dataset, 1)
    assert caught.value.reason == Reason.IO_ERROR
    fail_on(monkeypatch, builtins, "open", lambda path: path.endswith(".jpg"))
    with unavailable(f"{mount}/a"):
        load(dataset, 1)


@pytest.mark.parametrize(
    "name", ["a/9.jpg", "never/0.jpg", "empty/0.jpg", "a/0.jpg/x", "a/\0", "a/\ud800", "x" * 5000], ids=range(7)
)
def test_what_never_was_there_is_a_bad_row(tmp_path, mount, name):
    (mount / "empty").mkdir()
    with pytest.raises(MissingMedia):
        load(dataset_with([mount / "a/0.jpg", mount / name], tmp_path), 1)


def test_links_of_one_folder_into_two_disks_of_which_one_is_away(tmp_path, mount):
    links = [tmp_path / f"{number}.jpg" for number in range(12)]
    for number, link in enumerate(links):
        link.symlink_to(photo(mount / "ab"[number % 10 == 1] / link.name))
    dataset = dataset_with(links, tmp_path)
    assert [load(dataset, row) for row in range(11)] == [[(96, 64)]] * 11
    (mount / "b").rename(tmp_path / "away")
    with unavailable(links[1]):
        load(dataset, 11)


def test_no_row_is_blamed_just_after_an_outage(tmp_path, mount, monkeypatch):
    dataset = dataset_with([mount / "a/0.jpg", mount / "a/1.jpg"], tmp_path)
    (mount / "a").rename(tmp_path / "away")
    with unavailable(mount):
        load(dataset, 1)
    (mount / "a").mkdir()
    (tmp_path / "away/0.jpg").rename(mount / "a/0.jpg")
    with pytest.raises(Outage, match="may still be recovering"):
        load(dataset, 1)
    monkeypatch.setattr(outages, "_RECOVERY_SECONDS", 0)
    with pytest.raises(MissingMedia):
        load(dataset, 1)


def test_a_server_that_sends_only_error_pages_is_an_outage(tmp_path, mount):
    with serving(mount) as server:
        dataset = dataset_with([f"{server.url}/a/{number}.jpg" for number in range(2)], tmp_path)
        server.faults = ["page"] * 99
        with unavailable(server.url, "the server sent a web page"):
            load(dataset, 1)


def test_what_a_worker_found_outlives_it_and_the_cache_but_not_the_run(tmp_path, mount):
    images = [mount / "a/0.jpg", *(photo(mount / f"b/{number}.jpg") for number in range(9))]
    dataset = dataset_with(images, tmp_path)
    worker = multiprocessing.get_context("fork").Process(target=lambda: [load(dataset, row) for row in range(1, 9)])
    worker.start()
    worker.join()
    shutil.rmtree(mount / "b")
    with pytest.raises(MissingMedia):
        load(dataset_with(images, tmp_path), 9)
    shutil.rmtree(tmp_path / "cache")
    with unavailable(f"{mount}/b"):
        load(dataset, 9)


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_folder_that_goes_between_finding_and_decoding(tmp_path, mount, comes_back):
    dataset = dataset_with([mount / "a/0.jpg"], tmp_path)

    def decode(path):
        """As a host's reader does, it says nothing of the cause."""
        del dataset.encoder.decode
        mount.rename(tmp_path / "away")
        if comes_back:
            (tmp_path / "away").rename(mount)
        with blaming_the_row(Reason.REJECTED_BY_TEMPLATE):
            raise RuntimeError("Error reading the file")

    dataset.encoder.decode = decode
    if comes_back:
        assert load(dataset, 0) == [(96, 64)]
        return
    with unavailable(mount):
        load(dataset, 0)


def test_a_folder_that_goes_before_the_collator_reads_it(tmp_path, mount):
    def collate(rows):
        if mount.exists():
            mount.rename(tmp_path / "away")
        return [Path(path).read_bytes() for row in rows for path in row["paths"]]

    dataset = dataset_with([mount / "a/0.jpg"], tmp_path, outage_timeout=0)
    with pytest.raises(StreamError, match="its storage is now unavailable"):
        list(DataLoader(dataset, 1, collate, workers=1))


@pytest.mark.parametrize("away", ["a/1.jpg", "a.jsonl"])
def test_a_folder_that_comes_back_just_before_it_is_checked(tmp_path, mount, monkeypatch, away):
    dataset = dataset_with([mount / "a/0.jpg", mount / "a/1.jpg"], tmp_path)
    misses = iter([True])
    fail_on(monkeypatch, os, "stat", lambda path: path.endswith(away) and next(misses, False), errno.ENOENT)
    assert load(dataset, 1) == [(96, 64)]


@pytest.mark.parametrize(("name", "writer"), [("a.jsonl", write), ("a.tar", write_shard), ("a.parquet", write_parquet)])
@pytest.mark.parametrize("is_remote", [False, True])
def test_the_storage_of_the_records_is_away(tmp_path, mount, name, writer, is_remote):
    writer(mount / name, [chat("a", images=[photo(tmp_path / "0.jpg")])])
    with serving(mount) as server:
        dataset = dataset_at(f"{server.url if is_remote else mount}/{name}", tmp_path)
        shutil.rmtree(tmp_path / "cache")
        mount.rename(tmp_path / "away")
        server.status = 503
        with unavailable(server.url, "status 503") if is_remote else unavailable(mount):
            load(dataset, 0)
        (tmp_path / "away").rename(mount)
        server.status = None
        assert load(dataset, 0) == [(96, 64)]


@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_server_that_has_worked_is_an_outage_at_once(tmp_path, mount, monkeypatch, status):
    with serving(mount) as server:
        urls = [f"{server.url.replace('//', '//me:secret@')}/a/{n}.jpg?signature=secret" for n in range(2)]
        dataset_with(urls, tmp_path)  # another rank, which fills the cache
        dataset = dataset_with(urls, tmp_path)
        monkeypatch.setattr(outages, "RETRY_DELAYS", ())
        server.status = status
        with unavailable(server.url, f".*{status}.*"):
            load(dataset, 1)
        server.status = None
        assert load(dataset, 1) == [(96, 64)]


def test_a_server_that_refuses_connections_is_an_outage_only_in_the_run_that_it_served(tmp_path, mount):
    with serving(mount) as server:
        urls = [f"{server.url}/a/{number}.jpg" for number in range(2)]
        dataset = dataset_with(urls, tmp_path)
    with unavailable(server.url):
        load(dataset, 1)
    with pytest.raises(BadRow, match="reading failed 4 times"):
        load(dataset_with(urls, tmp_path), 1)


def test_one_dead_url_is_a_bad_row(tmp_path, mount):
    with serving(mount) as server:
        dataset = dataset_with([f"{server.url}/a/{number}.jpg" for number in range(2)], tmp_path)
        server.faults = ["error"] * 9
        server.requests["a/0.jpg"] = 9
        with pytest.raises(BadRow, match="reading failed 4 times"):
            load(dataset, 1)


def test_one_dead_host_among_many_is_a_bad_row_and_all_of_them_an_outage(tmp_path, mount):
    finder = MediaFinder(Cache(str(tmp_path / "cache")))

    def fetch(server, name):
        return Path(outages.with_retries(lambda: fetched(finder.find(f"{server.url}/{name}", [""])))).read_bytes()

    with ExitStack() as stack:
        servers = [stack.enter_context(serving(mount)) for _ in range(5)]
        assert {fetch(server, "a/0.jpg") for server in servers} == {(mount / "a/0.jpg").read_bytes()}
        servers[0].status = 503
        with pytest.raises(BadRow, match="reading failed 4 times"):
            fetch(servers[0], "a/1.jpg")
        for server in servers:
            server.status = 503
        with unavailable("http://"):
            fetch(servers[0], "a/1.jpg")


def test_a_folder_of_one_rows_file_is_no_outage_until_its_neighbours_go_too(tmp_path):
    for row in "123":
        (tmp_path / "media" / row).mkdir(parents=True)
    dataset = dataset_with([photo(tmp_path / "media" / row / "0.png") for row in "123"], tmp_path)
    assert [load(dataset, row) for row in range(3)] == [[(96, 64)]] * 3
    shutil.rmtree(tmp_path / "media" / "2")
    with pytest.raises(MissingMedia):
        load(dataset, 1)
    (tmp_path / "media").rename(tmp_path / "away")
    with unavailable(tmp_path / "media"):
        load(dataset, 2)


def test_files_that_exist_but_never_opened_are_no_witnesses(tmp_path, mount, monkeypatch):
    fail_on(monkeypatch, builtins, "open", lambda path: path.endswith(".jpg"), errno.EACCES)
    dataset = dataset_with(sorted(mount.glob("a/*")), tmp_path)
    for row in range(3):
        with pytest.raises(BadRow, match="Permission denied"):
            load(dataset, row)
