"""Servers on loopback for tests and benchmarks: a folder over HTTP that can be told to falter, and S3."""

import json
import logging
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

Fault = Literal["error", "short", "hang up", "stall", "page", "no length", "drip"]


class FolderServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path, delay: float, faults: Sequence[Fault]) -> None:
        """The first GET requests for each file meet `faults`, one each."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay, self.faults = folder, delay, faults
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: Counter[str] = Counter()
        self.bytes_sent = 0
        self.authorization: str | None = None  # that every request must have
        self.status: int | None = None  # that every request gets, as in an outage
        self.is_silent = False  # whether requests are accepted and never answered
        self.takes_ranges = True
        self.validator: str | None = "ETag"  # or Last-Modified
        self.heads: Counter[str] = Counter()
        self.is_closed = False
        self.most_at_once = self.at_once = 0  # requests that wait out `delay`
        self.counting = threading.Lock()

    def handle_error(self, *details: Any) -> None:
        """Clients hang up when they have read enough."""


class _Handler(BaseHTTPRequestHandler):
    server: FolderServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        server, name = self.server, unquote(urlsplit(self.path).path).lstrip("/")
        name += "".join(parse_qs(urlsplit(self.path).query).get("part", ()))  # a query that chooses the file
        with server.counting:
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
        time.sleep(server.delay)
        with server.counting:
            server.at_once -= 1
        while server.is_silent and not server.is_closed:
            time.sleep(0.02)
        if server.is_closed:  # a connection that was kept alive has outlasted it
            self.close_connection = True
            return None
        if server.status:
            return self.send_error(server.status)
        if server.authorization and self.headers.get("Authorization") != server.authorization:
            return self.send_error(401)
        if not (path := server.folder / name).is_file():
            return self.send_error(404)
        fault = None
        server.heads[name] += self.command == "HEAD"
        if self.command == "GET":
            fault = next(iter(server.faults[server.requests[name] :]), None)
            server.requests[name] += 1
        if fault == "error":
            return self.send_error(503)
        self.close_connection = fault is not None
        if fault in ("hang up", "stall"):
            return time.sleep(2 * (fault == "stall"))
        return self._send(path, fault)

    do_HEAD = do_GET

    def _send(self, path: Path, fault: Fault | None) -> None:
        body, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if fault == "page":
            body, wanted = b"<html>Try again later.</html>", None
        if wanted and self.server.takes_ranges:
            body = body[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206 if wanted and self.server.takes_ranges else 200)
        if fault != "no length":
            self.send_header("Content-Length", str(len(body)))
        versions = {"ETag": str(path.stat().st_mtime_ns), "Last-Modified": self.date_time_string(path.stat().st_mtime)}
        if self.server.validator:
            self.send_header(self.server.validator, versions[self.server.validator])
        self.end_headers()
        if self.command != "GET":
            return
        if fault in ("short", "no length"):
            body = body[: len(body) // 2]
        step = 1 if fault == "drip" else 2**16
        for start in range(0, len(body), step):
            self.server.bytes_sent += self.wfile.write(body[start : start + step])
            if fault == "drip":
                time.sleep(0.02)

    def log_message(self, *details: Any) -> None:
        pass


class _GoogleHandler(_Handler):
    """Answers the two requests of Google Cloud Storage's JSON API that reading needs, for the bucket `data`."""

    def do_GET(self) -> None:
        name = unquote(urlsplit(self.path).path.partition("/b/data/o/")[2])
        if "alt=media" in self.path:
            self.path = f"/{name}"
            return super().do_GET()
        if not (path := self.server.folder / name).is_file():
            return self.send_error(404)
        status = path.stat()
        body = json.dumps({"name": name, "bucket": "data", "size": str(status.st_size), "generation": "1"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        return None


@contextmanager
def gs_bucket(folder: Path) -> Iterator[FolderServer]:
    """Serves `folder` as gs://data. During the block, gcsfs looks for no credentials and contacts only this server."""
    import fsspec

    with serving(folder) as server:
        server.RequestHandlerClass = _GoogleHandler
        environment = {"STORAGE_EMULATOR_HOST": server.url, "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        options = {"token": "anon", "project": "dummy", "endpoint_url": server.url}
        with patch.dict(os.environ, environment), patch.dict(fsspec.config.conf, {"gs": options, "gcs": options}):
            yield server


@contextmanager
def serving(folder: Path, delay: float = 0, faults: Sequence[Fault] = ()) -> Iterator[FolderServer]:
    with FolderServer(folder, delay, faults) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_closed = True
            server.shutdown()


@contextmanager
def s3_bucket(folder: Path, name: str = "data", acl: str = "private") -> Iterator[dict[str, str]]:
    """Serves a copy of `folder`. Yields the environment that leads a client to it, and nowhere else."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint, key, secret = f"http://127.0.0.1:{server.get_host_and_port()[1]}", "dummy-key", "dummy-secret"
    try:
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret
        )
        client.create_bucket(Bucket=name, ACL=acl)
        for path in filter(Path.is_file, folder.rglob("*")):
            client.put_object(Bucket=name, Key=str(path.relative_to(folder)), Body=path.read_bytes(), ACL=acl)
        yield {
            "AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1",
        }  # fmt: skip
    finally:
        server.stop()
