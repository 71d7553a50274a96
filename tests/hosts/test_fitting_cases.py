"""Rows on which a careless fit would teach an answer without its evidence. Each runs with the default options."""

import re

import pytest
import torch
from PIL import Image

from tests.hosts.test_preferences import pair
from tests.hosts.test_videos import seen
from tests.support.data import chat, dialogue, flag, flag_frames, flag_video, photo, write
from tests.support.jobs import HOST
from tests.support.pages import page, prose
from tests.support.warm import run_tool

pytestmark = pytest.mark.slow_in_swift

SWIFT = HOST == "swift"
FILLER = "The list of names is the same as in the last module. "
DOCUMENT = f"{FILLER * 60}The door code is QUOKKA. {FILLER * 60}"
QUESTION, ANSWER = "What is the door code?", "It is QUOKKA."


@pytest.fixture
def fit(train, tmp_path):
    """Trains on some rows in order. Returns for each its line in the ledger, and its batch unless it was skipped."""

    def run(*rows, spare=None, **fields):
        data = write(tmp_path / "a.jsonl", [*rows, spare or chat("spare-0")])
        result = train(data, shuffle=False, env={"PROBE_KEEP": "1"}, **fields)
        lines = {line["row"]: line for line in result.ledger() if "substitute_for" not in line}
        for number, batch in enumerate(result.batches()[: len(rows)]):
            if lines[number]["action"] == "fitted":
                tensors = torch.load(result.out / f"batch{number}.pt", weights_only=False)
                lines[number] |= {"answer": batch["answers"][0], "batch": tensors}
        return [lines[number] | {"log": result.log} for number in range(len(rows))]

    return run


def saved(image, path):
    image.save(path)
    return str(path)


def test_a_transcription_is_cut_before_its_page_blurs(fit, tmp_path):
    text = prose(800)
    (row,) = fit(dialogue("<image>Transcribe.", text, images=[saved(page(text), tmp_path / "a.png")]), length=1024)
    assert 22 * row["batch"]["image_grid_thw"][0, 1] * 14 / 1754 >= 8.9  # the size of the font, as the model sees it
    assert row["answer_cut"]
    assert text.startswith(row["answer"])


def test_many_pages_are_skipped_and_many_photos_are_shrunk(fit, tmp_path):
    pages = [saved(page(prose(800, number)), tmp_path / f"{number}.png") for number in range(8)]
    photos = [photo(tmp_path / f"{number}.jpg", (800, 600)) for number in range(16)]
    of_pages, of_photos = fit(chat("a-0", images=pages), chat("a-1", images=photos), length=2048)
    assert (of_pages["action"], "print that would blur" in of_pages["detail"]) == ("skipped", True)
    assert (of_photos["reason"], len(of_photos["batch"]["image_grid_thw"])) == ("media shrunk", 16)
    assert of_photos["answer"].startswith("a-1: a test<|im_end|>")


@pytest.mark.skipif(not SWIFT, reason="only ms-swift tiles by default")
def test_a_photo_gets_fewer_tiles(fit, tmp_path):
    (row,) = fit(chat("a-0", images=[photo(tmp_path / "a.jpg", (2048, 1536))]), family="internvl", length=2048)
    assert (row["reason"], len(row["batch"]["pixel_values"])) == ("media shrunk", 7)
    assert row["answer"].startswith("a-0: a test<|im_end|>")


@pytest.mark.skipif(SWIFT, reason="the setting is LLaMA-Factory's")
def test_scans_lose_a_little_size_whatever_numbers_they_show(fit, tmp_path):
    extras = ["", "as shown before [12, 13].", "| North | 120 | 98 | 143 | 160 |", "Tel. 555 0142"]
    texts = [f"{prose(700)} {extra}" for extra in extras]
    scan = saved(page(texts[0]).resize((2480, 3508)), tmp_path / "a.jpg")
    rows = [dialogue("<image>Transcribe.", text, images=[scan]) for text in texts]
    fitted = fit(*rows, family="qwen3_vl", length=8192, settings={"image_max_pixels": 2**24})
    for text, row in zip(texts, fitted, strict=True):
        assert (row["reason"], row["sizes"][0]["scale"] > 0.85) == ("media shrunk", True)
        assert row["answer"].startswith(f"{text}<|im_end|>")


def test_coordinates_in_prose_keep_the_size_of_their_image(fit, tmp_path):
    answers = ["Click at 412,305.", "It is in row 305, column 412.", "It is 412 pixels from the left edge."]
    images = [photo(tmp_path / "a.jpg", (756, 560))]
    for row in fit(*(dialogue("<image>Where?", answer, images=images) for answer in answers), length=256):
        assert row["action"] == "skipped"
        assert re.search(r"pixel coordinates such as .*(412|305).* set the option `coordinates`", row["detail"])


def test_relative_coordinates_let_their_images_shrink(fit, tmp_path):
    clicks = [f'{{"click": [{100 + 200 * number}, 500]}}' for number in range(4)]
    turns = [text for click in clicks for text in ("<image>Go on.", click)]
    images = [photo(tmp_path / "a.jpg", (1008, 756))] * 4
    (row,) = fit(dialogue(*turns, "And?", "Done.", images=images), family="qwen3_vl", length=1024)
    assert row["reason"] == "media shrunk"
    assert all(answer in row["answer"] for answer in [*clicks, "Done."])


def test_a_video_keeps_every_frame_or_is_skipped(fit, tmp_path):
    videos = [flag_frames(tmp_path, 96, (224, 224))]
    videos += [flag_video(tmp_path / f"{seconds}.mp4", seconds, (224, 224), rate=2) for seconds in (50, 64)]
    listed, file, too_long = fit(*(chat("a-0", videos=[video]) for video in videos), length=1024)
    for row, frames in (listed, 96), (file, 100):
        (video,) = seen(row["batch"], "qwen2_5_vl")
        assert video.times == pytest.approx([number / frames for number in range(frames)], abs=0.015)
    assert too_long["action"] == "skipped"
    assert re.search(r"Setting (FPS_MAX_FRAMES|video_maxlen) to 1\d\d would keep it", too_long["detail"])


def test_a_prompt_never_loses_text(fit):
    in_system = dialogue(QUESTION, ANSWER)
    in_system["messages"].insert(0, {"role": "system", "content": DOCUMENT})
    items = " ".join(f"item {letter}{other}," for letter in "abcdefgh" for other in "abcdefghijkl")
    copying = dialogue(f"Copy this: {items}", items)
    first, second, third = fit(dialogue(DOCUMENT + QUESTION, ANSWER), in_system, copying, length=512)
    assert (first["action"], second["action"], third["reason"]) == ("skipped", "skipped", "answer cut")
    assert items.startswith(third["answer"])
    assert third["tokens_before"] - third["tokens_after"] < (third["batch"]["labels"] < 0).sum()  # the prompt is whole


def test_a_dataset_of_long_prompts_fails_the_check_and_the_run(job, attempt, tmp_path):
    data = write(tmp_path / "a.jsonl", [dialogue(DOCUMENT + QUESTION, ANSWER)] * 2)
    assert run_tool(job(data, length=512), "check")[0] == 1
    run = attempt(data, length=512)
    assert run.status
    assert re.search(r"To keep the long rows whole, set (cutoff_len|--max_length) to \d{4}\.", run.log)


def test_a_pair_never_loses_text(fit):
    after_document = pair(dialogue(DOCUMENT, "I have read it.", QUESTION, ANSWER), "I cannot see any code.")
    late_turn = pair(dialogue("Six times seven?", f"48? {FILLER * 60}No, 42."), f"42? {FILLER * 60}No, 48.")
    for row in fit(after_document, late_turn, spare=pair(chat("spare-0"), "No."), stage="dpo", length=512):
        assert (row["action"], "its chosen and rejected replies cannot be cut" in row["detail"]) == ("skipped", True)


def test_left_truncation_never_drops_or_moves_an_image(fit, tmp_path):
    images = [saved(Image.new("RGB", (224, 168), colour), tmp_path / f"{colour}.png") for colour in ("red", "blue")]
    turns = "<image>The first.", FILLER * 25, "<image>The second.", FILLER * 25, "What colour is the first?", "Red."
    left = {"settings": {"truncation_strategy": "left"}} if SWIFT else {"options": {"overflow": "left"}}
    (row,) = fit(dialogue(*turns, images=images), length=256, **left)
    assert (FILLER * 25).startswith(row["answer"])
    assert len(row["batch"]["image_grid_thw"]) == 1
    assert row["batch"]["pixel_values"][:, 0].min() > 1  # the red channel


def test_an_earlier_image_is_not_dropped_for_the_last_answer(fit, tmp_path):
    images = [saved(flag((224, 168)), tmp_path / "a.png")] * 4
    row = dialogue(*["<image>Remember this.", "Done."] * 4, "What colour was the first?", "Red.", images=images)
    settings = {"loss_scale": "last_round"} if SWIFT else {"mask_history": True}
    assert fit(row, family="llava", length=2048, settings=settings)[0]["action"] == "skipped"
