"""How much of an optimizer's state the process tree holds twice, when that is rewritten at every step."""

import tempfile
from pathlib import Path

import psutil
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.harness import LLAMAFACTORY, MIB, main, report
from tests.support.letters import Letters, rows_file
from vlm_data_plugin import attach, open_dataset

STATE_BYTES = 1024 * MIB


class Offloaded(torch.optim.SGD):
    """Its state is in the machine's memory from the moment that it is built, as DeepSpeed's is."""

    def __init__(self, parameters, state_bytes, **settings):
        super().__init__(parameters, **settings)
        self.moments = torch.ones(state_bytes, dtype=torch.uint8)

    def step(self, closure=None):
        self.moments += 1
        return super().step(closure)


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": super().forward(inputs).sum()}


class Meter(TrainerCallback):
    """The peak of the tree's proportional set size, in training and in evaluation."""

    peak = 0

    def read(self, *args, **kwargs):
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self.peak = max(self.peak, sum(process.memory_full_info().pss for process in tree))

    on_step_end = on_prediction_step = read


def peak_with(state_bytes: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        dataset, meter = open_dataset(rows_file(Path(folder), 16), Letters()), Meter()
        trainer = Trainer(
            Model(1, 1),
            TrainingArguments(folder, max_steps=6, eval_strategy="steps", eval_steps=2, use_cpu=True, report_to="none"),
            data_collator=lambda rows: {"inputs": torch.ones(len(rows), 1), "labels": torch.ones(len(rows))},
            train_dataset=dataset,
            eval_dataset=dataset,
            callbacks=[meter],
            optimizer_cls_and_kwargs=(Offloaded, {"state_bytes": state_bytes}),
        )
        attach(trainer, workers=2)
        trainer.train()
    return meter.peak


def held_twice() -> None:
    if LLAMAFACTORY:  # once imported, ms-swift breaks a plain Trainer
        without = peak_with(0)
        share = (peak_with(STATE_BYTES) - without) / STATE_BYTES - 1
        report("1 GiB of optimizer state, the share held twice", f"{share:.0%}", share < 0.3)


if __name__ == "__main__":
    main(held_twice)
