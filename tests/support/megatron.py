"""A `Job` for `megatron sft`, `megatron pt` and `megatron rlhf`. By default it runs on CPUs, with a stand-in model."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from tests.support.jobs import Job, Result, free_port, read_lines

_ON_CPUS = {
    "ddp_backend": "gloo", "dataloader_pin_memory": False, "dataloader_multiprocessing_context": "fork",
    "masked_softmax_fusion": False, "bias_activation_fusion": False, "bias_dropout_fusion": False,
    "gradient_accumulation_fusion": False, "cross_entropy_loss_fusion": False,
}  # fmt: skip
_SIZES = {"tp": "tensor_model", "cp": "context", "pp": "pipeline_model", "vpp": "virtual_pipeline_model"}


@dataclass(frozen=True)
class MegatronJob(Job):
    global_batch: int = 4
    tp: int = 1
    cp: int = 1
    pp: int = 1
    vpp: int = 1
    on_gpu: bool = False

    def arguments(self) -> list[str]:
        self.out.mkdir(parents=True, exist_ok=True)
        settings = self._for_swift() | dict.fromkeys(["gradient_checkpointing", "eval_strategy", "use_cpu"])
        settings |= {
            "output_dir": self.out, "num_train_epochs": 1, "logging_steps": 1, "micro_batch_size": self.batch,
            "global_batch_size": self.global_batch, "dataloader_num_workers": self.workers, "no_save_optim": True,
            "no_save_rng": True, "tuner_type": "full" if self.stage in ("sft", "pt") else "lora", "merge_lora": False,
        }  # fmt: skip
        settings |= {f"{name}_parallel_size": getattr(self, short) for short, name in _SIZES.items()}
        if self.on_gpu:
            settings |= {"ddp_backend": "nccl", "torch_dtype": "bfloat16", "bf16": True}
        else:
            settings |= _ON_CPUS | {"model": _with_four_layers(settings["model"])}
        listed = {
            key: value if isinstance(value, list) else [value] for key, value in (settings | self.settings).items()
        }
        return [word for key, values in listed.items() if values != [None] for word in (f"--{key}", *map(str, values))]

    def tool_arguments(self, *words: object) -> list[str]:
        return [*map(str, words), "--", f"NPROC_PER_NODE={self.ranks}", "megatron", *self.command()[1:]]

    def environment(self) -> dict[str, str]:
        launch = {"NPROC_PER_NODE": str(self.ranks), "MASTER_PORT": str(free_port())}
        return super().environment() | launch | {"PROBE_MEGATRON": "gpu" if self.on_gpu else "cpu"}

    def command(self) -> list[str]:
        return [str(self.bin / "megatron"), *super().command()[1:]]

    def result(self, status: int) -> "MegatronResult":
        return MegatronResult(self.out, status)


class MegatronResult(Result):
    def copies(self, split: str = "train") -> dict[int, list[list[dict[str, Any]]]]:
        """For each data-parallel rank, the micro-batches that each of its ranks and model chunks got."""
        copies: dict[int, dict[tuple[Path, int], list[dict[str, Any]]]] = {}
        for path in sorted(self.out.glob("rank*.jsonl")):
            for line in read_lines(path):
                if line["split"] == split:
                    copies.setdefault(line["data_rank"], {}).setdefault((path, line["chunk"]), []).append(line)
        return {rank: list(copies[rank].values()) for rank in sorted(copies)}

    def batches(self, split: str = "train") -> list[dict[str, Any]]:
        """Of all data-parallel ranks, in the order of their positions."""
        firsts = [copies[0] for copies in self.copies(split).values()]
        return [batch for abreast in zip(*firsts, strict=True) for batch in abreast]

    def logged(self, key: str) -> list[Any]:
        return [entry[key] for entry in read_lines(self.out / "logging.jsonl") if key in entry]

    def steps(self, rank: int = 0) -> list[dict[str, Any]]:
        """The learning rate and the gradient of each step."""
        return read_lines(self.out / f"steps{rank}.jsonl")


def _with_four_layers(model: Path) -> Path:
    """Pipeline stages need several layers. The stand-in never reads the weights."""
    folder = model.with_name(f"four_layers_of_{model.name}")
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            config = json.loads((shutil.copytree(model, folder) / "config.json").read_text())
            text = config.get("text_config", config)
            text["num_hidden_layers"] = 4
            text.pop("layer_types", None)
            (folder / "config.json").write_text(json.dumps(config))
    return folder
