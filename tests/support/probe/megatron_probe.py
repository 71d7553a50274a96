"""Records each micro-batch that Megatron-SWIFT prepares for its model, and lets its training loop run on CPUs.

The lines go to PROBE_OUT/rank<N>.jsonl, as those of `trainer_probe` do. With PROBE_MEGATRON=cpu, these parts are
stand-ins: Transformer Engine, the model, the optimizer, and "cuda" as the name of a device. The arguments, the process
groups, the collator, the loop, the pipeline schedules, the loss functions, the learning-rate schedule, and the saving
and loading of the step are the host's own. Each step then also adds a line to PROBE_OUT/steps<N>.jsonl.
"""

import contextlib
import importlib.machinery
import json
import os
import shutil
import sys
import time
import types
import typing
from pathlib import Path

import psutil
import torch
from trainer_probe import TAG, cpu_seconds, digest, total


def install():
    if os.environ["PROBE_MEGATRON"] == "cpu":
        _stand_in_for_the_gpu()
    from megatron.core import mpu
    from swift.megatron.arguments import MegatronArguments
    from swift.megatron.trainers.base import BaseMegatronTrainer

    # The parser of transformers 5.19 rejects the union that this field has.
    MegatronArguments.__annotations__["cp_comm_type"] = typing.Optional[str]  # noqa: UP045
    prepare = BaseMegatronTrainer._prepare_batch

    def probed_prepare(trainer, batch, vp_stage=None):
        text = trainer.template.tokenizer.decode(batch["input_ids"].flatten())
        line = {
            "split": "train" if trainer.wrapped_models[0].training else "eval",
            "step": trainer.state.iteration + 1,
            "data_rank": mpu.get_data_parallel_rank(),
            "chunk": vp_stage or 0,
            "tags": TAG.findall(text),
            "padded": batch["input_ids"].numel(),
            "classes": batch["labels"].tolist() if "labels" in batch and batch["labels"].dim() == 1 else None,
            "time": time.time(),
        }
        if os.environ.get("PROBE_DIGESTS") != "0":
            line["tensors"] = digest(batch)
        if "PROBE_EVERY" in os.environ:
            line["cpu"] = total(psutil.Process(int(os.environ["PROBE_ROOT"])).children(True), cpu_seconds)
        _append("rank", line)
        return prepare(trainer, batch, vp_stage)

    BaseMegatronTrainer._prepare_batch = probed_prepare


def _append(stem, line):
    with Path(os.environ["PROBE_OUT"], f"{stem}{torch.distributed.get_rank()}.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")


def _do_nothing(*args, **kwargs):
    pass


class _Hollow(types.ModuleType):
    """A package that has any class and any submodule that is asked for. It is its own finder and loader."""

    __version__ = "2.10.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper():
            setattr(self, name, type(name, (torch.nn.Module,), {}))
        else:
            setattr(self, name, importlib.import_module(f"{self.__name__}.{name}"))
        return getattr(self, name)

    @classmethod
    def find_spec(cls, name, path, target=None):
        is_ours = name.partition(".")[0] == "transformer_engine"
        return importlib.machinery.ModuleSpec(name, cls, is_package=True) if is_ours else None

    create_module = classmethod(lambda cls, spec: cls(spec.name))
    exec_module = _do_nothing


class _Stage(torch.nn.Module):
    """One chunk of a model, with one weight. A label's loss is that weight times (1 + the label's id modulo 7)."""

    visual = None
    zero_grad_buffer = _do_nothing

    def __init__(self, trainer, vp_stage):
        from megatron.core import mpu
        from megatron.core.enums import ModelType

        super().__init__()
        self.args, self.config, self.vp_stage = trainer.args, trainer.config, vp_stage
        self.model_type, self.weight = ModelType.encoder_or_decoder, torch.nn.Parameter(torch.ones(()))
        self.is_last, self.input = mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage), None

    def set_input_tensor(self, tensor):
        self.input = tensor[0] if isinstance(tensor, list) else tensor

    def get_input_tensor(self):
        return self.input

    def disable_adapter(self):
        return contextlib.nullcontext()

    def forward(self, input_ids, labels=None, **kwargs):
        weight = self.weight if self.input is None else self.weight * self.input.mean()
        if not self.is_last:
            return weight * torch.ones(*reversed(input_ids.shape), self.config.hidden_size)
        if self.args.task_type == "seq_cls":  # the logits depend on the token before the end of the row's last turn
            return weight * (input_ids.roll(3, 1)[..., None] % 7 * torch.arange(1, self.args.num_labels + 1) / 7)
        return weight * (1 + labels % 7)


class _Optimizer:
    """Notes the learning rate and the gradient of the last stage, and changes no weight."""

    def __init__(self, trainer):
        self._trainer, self._weight = trainer, trainer.wrapped_models[-1].weight
        self.param_groups = [{"params": [self._weight], "lr": 0.0}]

    def scale_loss(self, loss):
        return loss

    def zero_grad(self):
        self._weight.grad = None

    def step(self):
        step = self._trainer.state.iteration + 1
        _append("steps", {"step": step, "rate": self.param_groups[0]["lr"], "gradient": self._weight.grad.item()})
        return True, 0.0, 0


def _stand_in_for_the_gpu():
    # These modules must see that Transformer Engine is absent, so they are imported before its stand-in exists.
    for name in "models.gpt.gpt_layer_specs", "optimizer":
        importlib.import_module(f"megatron.core.{name}")
    importlib.import_module("peft")
    from megatron.core.extensions import transformer_engine as layers
    from megatron.core.pipeline_parallel import schedules

    sys.meta_path.append(_Hollow)
    for name in "TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear", "TEFusedMLP":
        setattr(layers, name, getattr(layers, name, None) or type(name, (torch.nn.Module,), {}))
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.max_memory_reserved = lambda *args: 0
    torch.cuda.synchronize = _do_nothing
    # The schedules make a counter on "cuda". Replacing torch.zeros everywhere would break torch.jit.
    schedules.torch = types.SimpleNamespace(**vars(torch))
    schedules.torch.zeros = lambda *size, device=None, **options: torch.zeros(*size, **options)

    from swift.megatron.model.utils import get_mcore_model_config
    from swift.megatron.trainers import base

    def save_config(models, folder, args, peft_format, **options):
        """A later run can take the folder as its model, since no weights are ever read."""
        if torch.distributed.get_rank() == 0 and not peft_format:
            for file in Path(args.model_dir).iterdir():
                if file.suffix in (".json", ".jinja") and file.name not in ("args.json", "vlm_stream_state.json"):
                    shutil.copy(file, folder)

    def prepare_model(trainer):
        trainer.config = get_mcore_model_config(trainer.args, trainer.template.config)
        chunks = trainer.args.virtual_pipeline_model_parallel_size
        stages = [_Stage(trainer, chunk) for chunk in (range(chunks) if chunks else [None])]
        trainer.unwrapped_models = trainer.wrapped_models = trainer.peft_models = stages
        trainer.bridge = types.SimpleNamespace(save_weights=save_config)

    def build_optimizer(trainer):
        optimizer = _Optimizer(trainer)
        return optimizer, base.get_optimizer_param_scheduler(trainer.args, optimizer)

    trainer_class = base.BaseMegatronTrainer
    trainer_class.prepare_model, trainer_class.get_optimizer_and_scheduler = prepare_model, build_optimizer
    trainer_class._initialize_embedding = base.warmup_jit_function = base.finalize_model_grads = _do_nothing
    base.track_moe_metrics = _do_nothing
