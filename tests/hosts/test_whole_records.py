"""All that a record holds reaches the model where the record has it, or the row is refused with the key's name."""

import json
import re
import sys

import pytest

from tests.support.data import chat, clip, dialogue, flag, photo, write
from tests.support.encoders import parts
from tests.support.jobs import HOST, IS_SWIFT_3
from tests.support.warm import run_tool
from vlm_data_plugin import BadRow, Config
from vlm_data_plugin.rows.row_loader import LoadOptions, RowLoader

in_swift = pytest.mark.skipif(HOST != "swift", reason="about ms-swift's formats")
in_llamafactory = pytest.mark.skipif(HOST != "llamafactory", reason="about LLaMA-Factory's formats")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def load(models, tmp_path):
    """Returns the text of each sequence of a record, in which [12] is an image or a video of 12 tokens."""
    photo(tmp_path / "a.jpg", (112, 84)), photo(tmp_path / "b.jpg", (140, 112))

    def texts(record, family="qwen2_5_vl", pairs=False):
        host = parts(models, family, pairs=pairs)
        sample = RowLoader(host.encoder, Config()).load(lambda: host.read(record, str(tmp_path)), 0, LoadOptions())
        decoded = map(host.tokenizer.decode, host.collate([sample.features])["input_ids"].tolist())
        media = r"<\|vision_start\|>(.*?)<\|vision_end\|>"
        decoded = [re.sub(media, lambda found: f"[{found[1].count('_pad')}]", text) for text in decoded]
        return [re.sub(r"<\|im_start\|>\w+\n|<\|\w+\|>", "", text.partition("user\n")[2]).split() for text in decoded]

    return texts


@pytest.mark.parametrize("key", ["video_start", "nframes", "resized_width", "max_pixels"])
def test_a_setting_in_a_part_is_named(load, key):
    part = {"type": "image", "image": "a.jpg"}
    assert load(dialogue([part | {key: None, "index": 0}], "Yes.")) == [["[12]", "Yes."]]
    with pytest.raises(BadRow, match=key):
        load(dialogue([part | {key: 4}], "Yes."))


def test_media_that_the_model_does_not_take_is_named(load, tmp_path):
    with pytest.raises(BadRow, match="video"):
        load(chat("a-0", images=["a.jpg"], videos=[clip(tmp_path / "a.mp4")]), "pixtral")


def test_a_part_that_is_left_as_json_is_named(load):
    parts_as_text = json.dumps([{"type": "image", "image": "a.jpg"}])
    with pytest.raises(BadRow, match="part of type 'image' as JSON text"):
        load(dialogue(parts_as_text, "Yes."))
    assert load(dialogue("Write a part.", parts_as_text, images=["a.jpg"]))


@pytest.mark.skipif(IS_SWIFT_3, reason="ms-swift 3.12 does not read tool_calls")
def test_a_result_that_only_has_a_type_stays_json(load):
    found = [{"type": "video", "url": "https://example.com/1", "title": "Cats"}]
    asking = say("assistant", None, tool_calls=[{"function": {"name": "search", "arguments": "{}"}}])
    messages = [say("user", "Find."), asking, say("tool", found), say("assistant", "One.")]
    assert json.dumps(found) in " ".join(load({"messages": messages, "images": ["a.jpg"]})[0])


@pytest.mark.parametrize("column", ["picture", *["image"] * (HOST == "llamafactory")])
def test_a_column_that_is_not_read_stops_the_run_unless_it_is_text_only(train, attempt, job, tmp_path, column):
    rows = [dialogue(question, "a-0: a flag", **{column: "gone.jpg"}) for question in ("What?", "<image>\nWhat?")]
    data, entries = write(tmp_path / "a.jsonl", rows), {"columns": {"messages": "messages", "images": "images"}}
    run = attempt(data, entries=entries)
    assert run.status
    assert f"row 0 (line 1): the column {column!r} holds image files" in run.log
    assert run_tool(job(data, entries=entries), "check")[0]
    first, second = train(data, entries=entries, options={"text_only": True}).tensors()
    assert first == second


@in_llamafactory
def test_an_unmapped_column_is_named_in_place_of_its_placeholder(attempt, tmp_path):
    data = write(tmp_path / "a.jsonl", [chat("a-0", videos=["a.mp4"])])
    assert 'Add "videos": "videos" to `columns`' in attempt(data, entries={"columns": {"messages": "messages"}}).log


def test_a_file_name_in_the_text_or_beside_other_media_is_no_lost_column(load):
    assert load(dialogue("Rename cat.jpg", "Done.", name="cat.jpg"))
    assert load(dialogue("What?", "Code.", file="src/logo.png"))
    assert load(dialogue("What?", "A cat.", images=["a.jpg"], mask="mask.png")) == [["[12]What?", "A", "cat."]]


@in_swift
@pytest.mark.parametrize(
    ("record", "rejected"),
    [
        (dialogue("Draw.", "<image>", rejected_response="No <image>", rejected_images=["b.jpg"]), "Draw. No [20]"),
        (dialogue("Draw.", "<image>", rejected_response="No."), "Draw. No."),
        (dialogue("<image>", "Yes.", rejected_response="No.", rejected_images=[]), "[12] No."),
        (dialogue("<image>", "Yes.", rejected_messages=dialogue("<image>", "No.")["messages"]), "[12] No."),
        (dialogue("Is it?", "Yes.", rejected_messages=dialogue("Is it?", "No.")["messages"]), "[12]Is it? No."),
        (dialogue("<image>", "Yes.", rejected_messages=[say("assistant", "No.")]), "[12] No."),
        (dialogue("<image>", "Yes.", rejected_images=["b.jpg"]), "[20] Yes."),
        (dialogue("<image>", "Yes.", rejected_response="An <image> tag"), "[12] An <image> tag"),
    ],
)
def test_a_rejected_side_has_its_media_in_its_place(load, record, rejected):
    assert load(record | {"images": ["a.jpg"]}, pairs=True)[1] == rejected.split()


@in_swift
def test_a_rejected_side_gets_its_own_box(load):
    record = dialogue("<image>", "<bbox>", rejected_response="<bbox>", images=["a.jpg"])
    boxes = [[10, 10, 50, 50], [60, 20, 90, 70]]
    for reply in "<bbox>", "Maybe <bbox>":
        with pytest.raises(BadRow, match="rejected_objects"):
            load(record | {"rejected_response": reply, "objects": {"ref": [], "bbox": boxes}}, pairs=True)
    objects = {
        name: {"ref": [], "bbox": [box]} for name, box in zip(("objects", "rejected_objects"), boxes, strict=True)
    }
    assert [side[1] for side in load(record | objects, pairs=True)] == ["(10,10),(50,50)", "(60,20),(90,70)"]


@in_swift
@pytest.mark.parametrize(
    ("rejected", "message"),
    [
        ({"rejected_response": ["A dog.", "A cat."]}, "has 2 answers"),
        ({"rejected_messages": dialogue("<image>Other?", "No.")["messages"]}, "rejected_images"),
    ],
)
def test_an_unclear_rejected_side_is_refused(load, rejected, message):
    with pytest.raises(BadRow, match=message):
        load(dialogue("<image>", "Yes.", images=["a.jpg"], **rejected), pairs=True)


@in_llamafactory
def test_the_answers_of_a_pair_may_be_text_or_one_message(load):
    def pair(chosen, rejected, question="<image>"):
        return load(dialogue(question, chosen=chosen, rejected=rejected, images=["a.jpg"]), pairs=True)

    yes, no = say("assistant", "Yes."), say("assistant", "No.")
    assert pair("Yes.", "No.") == pair([yes], [no]) == pair(yes, no) == [["[12]", "Yes."], ["[12]", "No."]]
    assert pair(*([say("user", "<image>"), each] for each in (yes, no)), question="unused") == pair(yes, no)
    assert pair("Yes <image>", "No <image>", "Draw.") == [["Draw.", "Yes", "[12]"], ["Draw.", "No", "[12]"]]
    with pytest.raises(BadRow, match="'rejected' must be one message"):
        pair(yes, [no, no])
    with pytest.raises(BadRow, match="<image>"):
        pair("Yes.", "No <image>", "Draw.")


@in_swift
@pytest.mark.parametrize("codec", ["libsvtav1", "gif"])
def test_a_codec_that_decord_lacks_trains(models, load, tmp_path, codec):
    import av

    video = tmp_path / ("a.gif" if codec == "gif" else "a.mp4")
    with av.open(clip(tmp_path / "plain.mp4", size=(128, 128))) as plain, av.open(str(video), "w") as copy:
        stream = copy.add_stream(codec, 10, width=128, height=128, pix_fmt="rgb8" if codec == "gif" else "yuv420p")
        for frame in plain.decode():
            copy.mux(stream.encode(av.VideoFrame.from_image(frame.to_image())))
        copy.mux(stream.encode())
    assert load(chat("a-0", videos=[str(video)])) == load(chat("a-0", videos=["plain.mp4"]))


@pytest.mark.parametrize(
    "columns",
    [
        {"file": "a.jpg"},
        {"img": "iVBORw0KGgo" + "A" * 99},
        {"images": ["a.jpg"], "image_1": "a.jpg", "image_2": "b.jpg"},
    ],
)
def test_media_that_is_not_read_is_named(load, columns):
    with pytest.raises(BadRow, match="ignore_columns"):
        load(dialogue("What?", "So.", **columns))


def test_a_flat_list_of_frames_is_one_video(load):
    assert load(dialogue("<image>", "So.", videos=["a.jpg"] * 2)) == load(
        dialogue("<video>", "So.", videos=[["a.jpg"] * 2])
    )


def test_a_gif_that_holds_its_last_frame_is_whole(load, tmp_path):
    frames = [flag((128, 128), time / 10) for time in range(10)]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=[100] * 9 + [2500])
    assert load(chat("a-0", videos=["a.gif"]))


@pytest.mark.skipif(IS_SWIFT_3, reason="ms-swift 3.12 does not read tool_calls")
def test_older_and_looser_forms_of_a_call_train_as_the_usual_one(load):
    def call(result="", **fields):
        messages = [
            say("developer", "Help."),
            say("user", "Go."),
            say("assistant", None, **fields),
            say("tool", result),
        ]
        return load({"messages": [*messages, say("assistant", "Done.")], "images": ["a.jpg"]})

    function = {"name": "go", "arguments": ""}
    usual = call(tool_calls=[{"function": {"name": "go", "arguments": "{}"}}])
    assert call(None, function_call=function) == call(tool_calls=json.dumps([{"function": function}])) == usual


def test_an_answer_that_is_a_list_is_never_cut_to_its_first_item(attempt, tmp_path):
    rows = [{"instruction": "Box?", "output": [1, 2, 30, 40]}, {"instruction": "Which?", "output": {"a": 1}}]
    entries = {"formatting": "alpaca", "columns": {"prompt": "instruction", "response": "output"}}
    run = attempt(write(tmp_path / "a.jsonl", rows), entries=entries, shuffle=False)
    assert [batch["answers"][0].partition("<")[0] for batch in run.batches()] == ["[1, 2, 30, 40]", '{"a": 1}']


def test_a_question_in_a_column_that_is_not_read_stops_the_run(attempt, tmp_path):
    record = {"instruction": "Translate."} if HOST == "llamafactory" else {}
    entries = {"formatting": "alpaca", "columns": {"prompt": "instruction", "query": "qrys", "response": "output"}}
    run = attempt(write(tmp_path / "a.jsonl", [record | {"qry": "Good day", "output": "Bonjour"}]), entries=entries)
    assert run.status
    assert "'qry'" in run.log


def without_video_readers():
    sys.modules["decord"] = sys.modules["torchcodec"] = None


@in_swift
def test_a_missing_video_reader_is_named(job, tmp_path):
    check = job(write(tmp_path / "a.jsonl", [chat("a-0", videos=[clip(tmp_path / "a.mp4")])]))
    assert run_tool(check, "check", before=without_video_readers)[0] == 2
    assert "Install decord" in (check.out / "log.txt").read_text()
