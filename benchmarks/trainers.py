"""The targets of ms-swift's other trainers: the start of a packed Megatron run, and the media time of GRPO."""

import shutil
from dataclasses import replace

from benchmarks.harness import LLAMAFACTORY, RUNS, job, main, report
from tests.support.data import colourful_clip, write
from tests.support.jobs import PROBE
from tests.support.megatron import MegatronJob

_QUIET = {"PROBE_EVERY": "1", "PROBE_DIGESTS": "0"}


def megatron() -> None:
    """The CPU time of the whole process tree when the first micro-batch reaches the stand-in model."""

    def first_step(rows: int, plugin: bool) -> float:
        plain = job("big", rows, "megatron")
        settings = {"packing": True, "train_iters": 1, "num_train_epochs": None}
        fields = {"plugin": plugin, "length": 4096, "global_batch": 2, "env": _QUIET | {"MAX_PIXELS": "1003520"}}
        run = MegatronJob(plain.models, plain.out, plain.datasets, settings=settings, **fields).run().ok()
        return run.batches()[0]["cpu"]

    ours, stock = (min(first_step(*each) for _ in range(RUNS)) for each in ((30_000, True), (8, False)))
    figure = f"{ours:.1f} CPU s, {ours / stock:.2f}x stock on 8 rows"
    report("big, 30,000 rows, packed in Megatron, time to step 1", figure, ours <= 2 * stock)


def generation() -> None:
    """The CPU time that the training process spends fetching, encoding and collating, for two video prompts."""
    base = job("big", 8, "generation", stage="grpo", batch=8, length=8192, step_seconds=None)
    folder = base.out.with_name(f"{base.out.name}-data")
    folder.mkdir(parents=True, exist_ok=True)
    videos = [colourful_clip(folder / f"{seed}.mp4", 20, (1280, 720), 24, seed=seed) for seed in range(2)]
    rows = [{"messages": [{"role": "user", "content": "<video>a-0: what?"}], "videos": [path]} for path in videos]
    settings = {"external_plugins": PROBE / "rollout_probe.py", "reward_funcs": "probe", "num_generations": 8}
    settings |= {"use_vllm": False, "max_completion_length": 4, "beta": 0}
    env = {"VIDEO_MAX_PIXELS": "50176", "VIDEO_MIN_PIXELS": "3136"}
    base = replace(base, datasets=[write(folder / "a.jsonl", rows)], settings=settings, env=env)

    def media_seconds(plugin: bool) -> float:
        shutil.rmtree(base.out, ignore_errors=True)
        return replace(base, plugin=plugin).run().ok().batches()[-1]["media_cpu"] / len(rows)

    ours, stock = (min(media_seconds(plugin) for _ in range(RUNS)) for plugin in (True, False))
    figure = f"{ours:.2f} CPU s for each prompt, {ours / stock:.3f}x stock's {stock:.1f}"
    report("GRPO, 8 generations of a video, media in the training process", figure, ours <= stock / 4)


if __name__ == "__main__" and not LLAMAFACTORY:
    main(megatron, generation)
