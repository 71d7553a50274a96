"""People publish the output folder with their weights, and paste the log into bug reports."""

import json

import pytest

from tests.support.data import chat, photo, tags, write
from tests.support.servers import serving


@pytest.mark.parametrize("command_line", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_secrets_of_a_url_are_in_no_file_and_no_log(train, attempt, tmp_path, command_line):
    write(tmp_path / "served" / "a.jsonl", [chat(tag, images=["a.png"]) for tag in tags("a", 4)])
    photo(tmp_path / "served" / "a.png")
    with serving(tmp_path / "served") as server:
        server.authorization = "Basic dXNlcjptYWRldXAtcGFzc3dvcmQ="
        url = server.url.replace("//", "//user:madeup-password@") + "/a.jsonl?token=madeup-token"
        (tmp_path / "train.yaml").write_text(f"dataset: {url}\n")
        env = {"NO_PROXY": "127.0.0.1", "SWIFT_CONFIG_FILE": str(tmp_path / "train.yaml")}
        run = train(url, validation=0.25, settings={"save_strategy": "epoch"}, env=env, command_line=command_line)
    files = [path for path in run.out.rglob("*") if path.is_file()]
    assert {"log.txt", "args.json", "train.yaml"} <= {path.name for path in files}
    assert [path for path in files if b"madeup" in path.read_bytes()] == []
    saved = json.loads((run.out / "checkpoint-3" / "args.json").read_text())
    assert saved["vlm_stream_dataset"] == [server.url.replace("//", "//***@") + "/a.jsonl?***"]

    again = attempt(
        settings={"adapters": run.out / "checkpoint-3", "load_args": True, "load_data_args": True, "dataset": None}
    )
    assert "does not keep the password or the query" in again.log
    if not command_line:
        write(tmp_path / "served" / "a.jsonl", [chat(tag, images=["a.png"]) for tag in tags("a", 9)])
        with serving(tmp_path / "served") as server:
            url = server.url.replace("//", "//user:madeup-password@") + "/a.jsonl?token=madeup-token"
            saved["vlm_stream_dataset"] = [server.url.replace("//", "//***@") + "/a.jsonl?***"]  # the port is new
            (run.out / "checkpoint-3" / "args.json").write_text(json.dumps(saved))
            loading = {"adapters": run.out / "checkpoint-3", "load_args": True, "load_data_args": True}
            assert set(train(url, validation=0.25, settings=loading, env=env).tags()) == {
                *run.tags(),
                *tags("a", 9)[4:],
            }


def test_a_url_that_is_registered_as_a_path_is_refused_without_its_secrets(attempt, tmp_path):
    entry = {"dataset_name": "mine", "dataset_path": "http://user:madeup@127.0.0.1:9/a.jsonl?token=madeup"}
    (tmp_path / "info.json").write_text(json.dumps([entry]))
    run = attempt("mine", settings={"custom_dataset_info": tmp_path / "info.json"})
    assert "Give that URL in --dataset" in run.log
    assert "madeup" not in run.log
