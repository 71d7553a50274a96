"""Real steps on two CPU ranks whose model or batch is split between them, on rows with and without images."""

import pytest

from tests.hosts.test_resume import resuming
from tests.support.data import dialogue, photo, tags, write
from tests.support.jobs import HOST, PROBE, read_lines

pytestmark = pytest.mark.slow

FULL = {"finetuning_type": "full", "freeze_vision_tower": False, "freeze_multi_modal_projector": False}
if HOST == "swift":
    FULL = {"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False}
SAVING = {"num_train_epochs": 1, "save_strategy": "steps", "save_steps": 1, "save_only_model": False}

# ms-swift gives Pixtral no dummy image, so a rank without an image leaves the other rank waiting in the vision tower.
LAYOUTS = {"zero3": {"zero": 3, "family": "pixtral"}, "fsdp2": {"fsdp": True, "family": "pixtral"}}
if HOST == "swift":
    # With LoRA, since transformers 5.19 does not load the full weights of Qwen2.5-VL from a checkpoint.
    LAYOUTS["sequence"] = {"settings": {"sequence_parallel_size": 2, "attn_impl": "sdpa", "tuner_type": "lora"}}


def mixed(folder, name, count):
    """A quarter of the rows are text, and the shortest. Every four rows in turn have an image among them."""
    pictures = [photo(folder / f"{number}.jpg", (128, 64)) for number in range(3)]  # ms-swift stacks Pixtral's
    rows = []
    for number, tag in enumerate(tags(name, count)):
        images = [pictures[number % 3]] * bool(number % 4)
        rows.append(dialogue("<image>" * len(images) + "Why? " * (number % 5 + 1), f"{tag}: so it is", images=images))
    return write(folder / f"{name}.jsonl", rows)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_losses_match_stocks_and_a_resume_gives_the_same_steps(train, tmp_path, layout):
    training, evaluation = mixed(tmp_path, "a", 48), mixed(tmp_path, "b", 8)
    settings = FULL | SAVING | layout.get("settings", {}) | {"eval_strategy": "steps", "eval_steps": 1}
    if "settings" in layout:  # stock shuffles the evaluation rows under sequence parallelism
        settings["per_device_eval_batch_size"] = 1
    settings |= {"val_dataset": evaluation} if HOST == "swift" else {"dataset": "a", "eval_dataset": "b"}

    def run(plugin=True, options=None, **more):
        fields = layout | {"settings": settings | more, "options": options or {}, "plugin": plugin, "ranks": 2}
        data = [training] if HOST == "swift" else [training, evaluation]
        return train(*data, batch=4, accumulation=2, shuffle=False, step_seconds=None, command_line=True, **fields)

    ours, stock = run(), run(plugin=False)
    assert sorted(set(ours.tags())) == sorted(tags("a", 48))
    for figure in "loss", "eval_loss":
        assert len(ours.logged(figure)) >= 3
        assert ours.logged(figure) == pytest.approx(stock.logged(figure), rel=1e-4)

    reporting = {"transform": f"{PROBE.parent / 'transforms.py'}:report_forked_memory"} if "fsdp" in layout else None
    resumed = run(options=reporting, **resuming(ours, 1, num_train_epochs=1))
    assert resumed.tensors() == [batch["tensors"] for batch in ours.batches() if batch["step"] > 1]
    assert resumed.logged("loss")[1] == pytest.approx(ours.logged("loss")[1], rel=1e-4)
    if reporting:
        assert set((resumed.out / "forks.txt").read_text().splitlines()) == {"is_sharded=True has_state=False"}


@pytest.mark.skipif(HOST != "swift", reason="LLaMA-Factory has dummy media of its own")
@pytest.mark.parametrize(
    ("family", "stage", "layout"),
    [
        ("pixtral", "sft", {"zero": 3}),
        ("llava", "dpo", {"zero": 3}),
        ("pixtral", "sft", {"fsdp": True}),
        ("qwen3_vl", "sft", {"fsdp": True}),
        ("internvl", "sft", {"fsdp": True}),
    ],
)
def test_a_rank_with_no_image_neither_hangs_nor_changes_the_loss(train, tmp_path, family, stage, layout):
    """Stock hangs, so the losses to match are those of a run that is not sharded."""
    files = [mixed(tmp_path, "a", 8), mixed(tmp_path, "b", 4)]
    for file in files if stage == "dpo" else ():
        write(file, [row | {"rejected_response": "No."} for row in read_lines(file)])
    settings = {"val_dataset": files[1], "eval_strategy": "epoch", "learning_rate": 0}
    settings |= {"rpo_alpha": 1} if stage == "dpo" else {}  # or the loss would be the same for all rows

    def run(**fields):
        fields |= {"family": family, "stage": stage, "settings": settings, "ranks": 2}
        return train(files[0], shuffle=False, step_seconds=None, command_line=True, **fields)

    sharded, whole = run(**layout), run()
    assert sharded.tags() == whole.tags()
    for figure in "loss", "eval_loss":
        assert sharded.logged(figure)
        assert sharded.logged(figure) == pytest.approx(whole.logged(figure), rel=1e-5)
