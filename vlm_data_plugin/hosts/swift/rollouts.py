"""Patches the trainers of GRPO and GKD to take the prompts that prompts.py has prepared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from vlm_data_plugin.hosts.generation import Generation
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.prompts import has_teacher_view
from vlm_data_plugin.hosts.swift.splicing import Splicer
from vlm_data_plugin.hosts.trainer.evaluation import Evaluation
from vlm_data_plugin.hosts.trainer.train_loader import TrainerLoader
from vlm_data_plugin.patching import require
from vlm_data_plugin.types import Features, Outcome


def generation_of(stage: str, args: TrainingArguments, sequence_parallel_size: int) -> Generation:
    """Returns how the trainer of `stage` takes its prompts. GKD has one copy of each prompt, and uses it once."""
    is_grpo = stage == "grpo"
    copies = args.num_generations if is_grpo else 1
    return Generation(
        copies=copies,
        evaluation_copies=(is_grpo and args.num_generations_eval) or copies,
        micro_steps=args.steps_per_generation or 0,
        completions=args.generation_batch_size or 0,
        passes=args.num_iterations * sequence_parallel_size if is_grpo else 1,
        compares_ranks=is_grpo,
    )


class Rollouts(TrainerCallback):  # type: ignore[misc]
    """The constructor patches the trainer. The caller must then add this object to the trainer's callbacks."""

    def __init__(self, trainer: Trainer, evaluation: Evaluation, generation: Generation) -> None:
        require(Patches.library(), trainer, "_step")
        args, self._trainer = trainer.args, trainer
        resamples = args.max_resample_times if getattr(args, "dynamic_sample", False) else 0
        self._splicer = Splicer(batches=(1 + resamples) * (1 + bool(args.async_generate)))
        Patches.TO_SAMPLES.wrap(self._to_samples, on=trainer)
        Patches.RESAMPLE_FAILED.wrap(lambda stock, prompts, **options: prompts, on=trainer)
        Patches.GENERATE_AHEAD.wrap(lambda stock, loader: stock([loader.prompts_before_start()]), on=trainer)
        templates = [trainer.template]
        # The engine has its own copy of the template. A multi-turn scheduler reads the decoded images of that copy.
        if hasattr(trainer, "engine") and not getattr(args, "multi_turn_scheduler", None):
            templates.append(trainer.engine.template)
        for template in templates:
            Patches.ENCODE.wrap(partial(self._splicer.encode, template), on=template)
        if generation.compares_ranks:
            Patches.REWARD_METRICS.wrap(_ExactRewards(trainer, evaluation).compute)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, train_dataloader: Any, **_: Any
    ) -> None:
        assert isinstance(train_dataloader, TrainerLoader)
        self._trainer.dynamic_resample_iterator = iter(train_dataloader.resample, None)
        # The trainer counts micro-steps to know when to generate, and would start that count again on resuming.
        self._trainer._step = state.global_step * args.gradient_accumulation_steps

    def _to_samples(self, stock: Callable[..., Any], prompts: list[Features]) -> Any:
        self._splicer.add(prompt["encoding"] for prompt in prompts)
        rows = [prompt["row"] for prompt in prompts]
        if any(map(has_teacher_view, rows)):  # the trainer then fails on a row that has no such view
            rows = [row if has_teacher_view(row) else row | {"teacher_images": row.get("images", [])} for row in rows]
        return stock(rows)


class _ExactRewards:
    """Makes the reward metrics of an evaluation count each usable prompt once, and no filler.

    The trainer averages the metrics of its batches. So after each batch, the earlier metrics are replaced by those of
    all prompts so far.
    """

    def __init__(self, trainer: Trainer, evaluation: Evaluation) -> None:
        self._trainer, self._evaluation = trainer, evaluation
        self._pass: list[Outcome] | None = None
        self._rewards: list[tuple[torch.Tensor, torch.Tensor]] = []

    def compute(
        self, stock: Callable[..., Any], rewards: torch.Tensor, rewards_per_func: torch.Tensor, **options: Any
    ) -> Any:
        """Replaces `compute_reward_metrics`, which every rank calls with the rewards of all ranks."""
        if self._evaluation.is_running:
            loader = self._evaluation.latest
            if loader.outcomes is not self._pass:
                self._pass, self._rewards = loader.outcomes, []
            is_real = torch.tensor(loader.real_completions(), device=rewards.device)
            if len(is_real) == len(rewards) and (self._rewards or is_real.any()):  # a scheduler may add completions
                self._rewards.append((rewards[is_real], rewards_per_func[is_real]))
                rewards, rewards_per_func = map(torch.cat, zip(*self._rewards, strict=True))
                metrics = self._trainer._metrics["eval"]
                for name in [name for name in metrics if name.startswith(("reward", "frac_reward"))]:
                    del metrics[name]
        return stock(rewards=rewards, rewards_per_func=rewards_per_func, **options)
