"""One description of a training run, launched through whichever host is installed, and what it left behind."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

HOST = next(filter(importlib.util.find_spec, ["llamafactory", "swift"]), None)  # None where unit tests run
IS_LLAMAFACTORY_094 = HOST == "llamafactory" and version("llamafactory") == "0.9.4"
IS_SWIFT_3 = HOST == "swift" and version("ms-swift").startswith("3.")
PROBE = Path(__file__).parent / "probe"

# family: LLaMA-Factory's template, then ms-swift's model folder, model type and template
FAMILIES = {
    "qwen2_5_vl": ("qwen2_vl", "qwen2_5_vl_ids", "qwen2_5_vl", "qwen2_5_vl"),
    "qwen3_vl": ("qwen3_vl_nothink", "qwen3_vl_ids", "qwen3_vl", "qwen3_vl"),
    "internvl": ("intern_vl", "internvl", "internvl_hf" if IS_SWIFT_3 else "internvl", "internvl_hf"),
    "pixtral": ("pixtral", "pixtral", "pixtral", "pixtral"),
    "llava": ("llava", "llava", "llava1_5_hf", "llava1_5_hf"),
    "qwen2_audio": ("qwen2_audio", "qwen2_audio", "qwen2_audio", "qwen2_audio"),
}
if HOST == "swift" and not IS_SWIFT_3:
    FAMILIES["gemma4"] = None, "gemma4", "gemma4", "gemma4"
if not IS_SWIFT_3 and not IS_LLAMAFACTORY_094:
    FAMILIES["qwen2_5_omni"] = "qwen2_omni", "qwen2_5_omni", "qwen2_5_omni", "qwen2_5_omni"


def model_folder(family: str) -> str:
    return FAMILIES[family][1] if HOST == "swift" else family


@dataclass(frozen=True)
class Job:
    models: Path
    out: Path
    datasets: list[Path | str]
    family: str = "qwen2_5_vl"
    plugin: bool = True
    stage: str = "sft"  # or pt, dpo, orpo, simpo, rm, kto, and in ms-swift grpo and gkd
    length: int = 2048
    batch: int = 1
    accumulation: int = 1
    workers: int = 2
    ranks: int = 1
    shuffle: bool = True
    validation: float = 0
    shares: list[float] | None = None
    zero: int = 0
    fsdp: bool = False
    step_seconds: float | None = 0  # None runs the model
    options: dict[str, Any] = field(default_factory=dict)  # of the plugin
    settings: dict[str, Any] = field(default_factory=dict)  # of the host; None removes one
    entries: dict[str, Any] = field(default_factory=dict)  # added to each entry of dataset_info.json
    env: dict[str, str] = field(default_factory=dict)
    bin: Path = Path(sys.executable).parent

    def arguments(self) -> list[str]:
        """What follows `llamafactory-cli train` or `swift sft`."""
        self.out.mkdir(parents=True, exist_ok=True)
        settings = {
            "output_dir": str(self.out), "num_train_epochs": 1, "learning_rate": 1e-3, "logging_steps": 1,
            "per_device_train_batch_size": self.batch, "per_device_eval_batch_size": self.batch,
            "gradient_accumulation_steps": self.accumulation, "dataloader_num_workers": self.workers,
            "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "lora_dropout": 0.0, "use_cpu": True,
        }  # fmt: skip
        if self.zero:
            settings["deepspeed"] = self._write("deepspeed.json", _deepspeed_config(self.zero))
        if self.fsdp:
            settings |= _fsdp_settings(self._write)
        settings |= (self._for_llamafactory() if HOST == "llamafactory" else self._for_swift()) | self.settings
        settings = {key: value for key, value in settings.items() if value is not None}
        if HOST == "llamafactory":
            return [self._write("train.yaml", settings)]  # JSON is YAML
        if IS_SWIFT_3 and "tuner_type" in settings:
            settings["train_type"] = settings.pop("tuner_type")
        listed = {key: value if isinstance(value, list) else [value] for key, value in settings.items()}
        return [word for key, values in listed.items() for word in (f"--{key}", *map(str, values))]

    def tool_arguments(self, *words: object) -> list[str]:
        """What follows `vlm-stream`, for a command about this job."""
        return [*map(str, words), *["--"] * (HOST == "swift"), *self.arguments()]

    def environment(self) -> dict[str, str]:
        env = {
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(PROBE),
            "PROBE_OUT": str(self.out), "PROBE_ROOT": str(os.getpid()), "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(self.out / "cache"),
            "MODELSCOPE_CACHE": str(self.out / "cache"), "VLM_STREAM_CACHE_DIR": str(self.out / "cache"),
            "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "",
        }  # fmt: skip
        if self.step_seconds is not None:
            env["PROBE_STEP"] = str(self.step_seconds)
        if self.ranks > 1 or self.zero:
            env |= {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": str(self.ranks), "MASTER_PORT": str(free_port())}
        if self.zero == 3 and HOST == "swift":
            env["PROBE_GLOO"] = "1"
        if self.fsdp:
            env |= {"PROBE_GLOO": "1", "PROBE_FSDP": "1", "ACCELERATE_USE_FSDP": "true"}
        if HOST == "swift":
            env |= {f"VLM_STREAM_{name.upper()}": str(value) for name, value in self.options.items()}
        inherited = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        return inherited | env | self.env

    def command(self) -> list[str]:
        program = (
            ["llamafactory-cli", "train"]
            if HOST == "llamafactory"
            else ["swift", self.stage if self.stage in ("sft", "pt") else "rlhf"]
        )
        return [str(self.bin / program[0]), program[1], *self.arguments()]

    def start(self, *prefix: str) -> subprocess.Popen[bytes]:
        """Through the host's real command line, from outside the checkout."""
        command = [*prefix, *self.command()]
        with (self.out / "log.txt").open("w") as log:
            return subprocess.Popen(
                command, env=self.environment(), cwd=self.out, stdout=log, stderr=log, start_new_session=True
            )

    def run(self, *prefix: str, seconds: float = 1800) -> "Result":
        process = self.start(*prefix)
        try:
            return self.result(process.wait(seconds))
        finally:
            if process.poll() is None:
                process.terminate()
                os.killpg(process.pid, 9)

    def result(self, status: int) -> "Result":
        return Result(self.out, status)

    def _for_llamafactory(self) -> dict[str, Any]:
        info = {Path(path).stem: dataset_entry(str(path)) | self.entries for path in self.datasets}
        for entry in info.values() if self.stage == "kto" else ():
            entry["columns"]["kto_tag"] = "label"
        for entry in info.values() if self.stage not in ("sft", "kto") else ():
            entry.update(ranking=True, columns=entry["columns"] | {"chosen": "chosen", "rejected": "rejected"})
        self._write("dataset_info.json", info)
        settings = {
            "model_name_or_path": str(self.models / self.family), "template": FAMILIES[self.family][0],
            "stage": self.stage, "do_train": True, "finetuning_type": "lora", "lora_target": "q_proj,v_proj",
            "dataset_dir": str(self.out),
            "dataset": ",".join(info), "cutoff_len": self.length, "disable_shuffling": not self.shuffle,
            "disable_gradient_checkpointing": True, "val_size": self.validation, "use_cpu": not self.zero,
            "eval_strategy": "epoch" if self.validation else "no",
        }  # fmt: skip
        if self.stage in ("orpo", "simpo"):
            settings |= {"stage": "dpo", "pref_loss": self.stage}
        if self.shares:
            settings |= {"mix_strategy": "interleave_under", "interleave_probs": ",".join(map(str, self.shares))}
        if self.plugin:
            settings |= {"dataset_loader": "vlm_stream", **{f"vlm_stream_{k}": v for k, v in self.options.items()}}
        return settings

    def _for_swift(self) -> dict[str, Any]:
        _, folder, model_type, template = FAMILIES[self.family]
        settings = {
            "model": self.models / folder, "model_type": model_type, "template": template, "check_model": False,
            "torch_dtype": "float32", "bf16": False, "fp16": False, "add_version": False, "max_length": self.length,
            "dataset": self.datasets, "dataset_shuffle": self.shuffle, "train_dataloader_shuffle": self.shuffle,
            "split_dataset_ratio": self.validation, "interleave_prob": self.shares, "gradient_checkpointing": False,
            "eval_strategy": "epoch" if self.validation else "no", "use_cpu": self.zero != 3,
            "ddp_backend": "gloo" if self.ranks > 1 else None,
            "rlhf_type": None if self.stage in ("sft", "pt") else self.stage,
        }  # fmt: skip
        if self.plugin:
            printed = subprocess.check_output([self.bin / "vlm-stream", "register-path"], text=True, cwd=self.out)
            settings["custom_register_path"] = printed.strip()
        return settings

    def _write(self, name: str, content: Any) -> str:
        (self.out / name).write_text(json.dumps(content, indent=2, default=str))
        return str(self.out / name)


@dataclass(frozen=True)
class Result:
    out: Path
    status: int

    @property
    def log(self) -> str:
        return (self.out / "log.txt").read_text(errors="replace")

    def ok(self) -> "Result":
        if self.status:
            raise RuntimeError(f"The run in {self.out} ended with status {self.status}:\n{self.log[-6000:]}")
        return self

    def batches(self, split: str = "train") -> list[dict[str, Any]]:
        """Of all ranks, in the order of their positions."""
        ranks = [read_lines(path) for path in sorted(self.out.glob("rank*.jsonl"))]
        ranks = [[batch for batch in batches if batch["split"] == split] for batches in ranks]
        return [batch for abreast in zip(*ranks, strict=True) for batch in abreast]

    def tags(self, split: str = "train") -> list[str]:
        return [tag for batch in self.batches(split) for tag in batch["tags"]]

    def tensors(self, split: str = "train") -> list[dict[str, Any]]:
        return [batch["tensors"] for batch in self.batches(split)]

    def ledger(self) -> list[dict[str, Any]]:
        return [line for path in sorted(self.out.glob("vlm_stream/rows-rank*.jsonl")) for line in read_lines(path)]

    def summary(self) -> dict[str, Any]:
        return json.loads((self.out / "vlm_stream" / "summary.json").read_text())

    def logged(self, key: str) -> list[Any]:
        if HOST == "swift":
            history = read_lines(self.out / "logging.jsonl")[-1]["log_history"]
        else:
            history = json.loads((self.out / "trainer_state.json").read_text())["log_history"]
        return [entry[key] for entry in history if key in entry]


def dataset_entry(address: str) -> dict[str, Any]:
    """For LLaMA-Factory's dataset_info.json. Stock rejects a column that the file lacks."""
    path, head = Path(address), b'"images"'
    if "://" not in address and path.suffix not in (".parquet", ".tar"):
        with (min(path.iterdir()) if path.is_dir() else path).open("rb") as file:
            head = file.read(2**20)
    columns = {name: name for name in ("messages", "images", "videos", "audios") if name.encode() + b'"' in head}
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    tags |= {"system_tag": "system", "function_tag": "function_call", "observation_tag": "observation"}
    return {
        "file_name": address,
        "formatting": "sharegpt",
        "columns": columns | {"messages": "messages"},
        "tags": tags,
    }


def read_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _fsdp_settings(write: Callable[[str, Any], str]) -> dict[str, Any]:
    config = {"version": 2, "fsdp_version": 2, "cpu_ram_efficient_loading": False, "state_dict_type": "FULL_STATE_DICT"}
    settings = {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    return {"fsdp": write("fsdp.json", settings)} if HOST == "swift" else settings


def _deepspeed_config(stage: int) -> dict[str, Any]:
    automatic = [
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ]
    return dict.fromkeys(automatic, "auto") | {
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
    }
