"""Runs `vlm-stream check` on a host's own multimodal examples, with a tiny model and local data swapped in.

    .envs/swift/bin/python -m scripts.host_examples PATH/TO/ms-swift

It prints a line for each example, and then the counts that docs/hosts.md gives, for each family of trainers.
It exits with 1 if any ends in a traceback.
"""

import json
import re
import shlex
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tests.support.cache import cached_models
from tests.support.data import chat, photo, tags, write
from tests.support.jobs import HOST, Job
from tests.support.warm import run_command

_RETRIEVAL = ("embedding", "reranker", "generative_reranker")
_COMMAND = re.compile(r"^((?:\w+=\S*\s+)*)(swift|megatron) (sft|pt|rlhf)\s(.*)", re.MULTILINE)
_MULTIMODAL = re.compile(r"vl|omni|mllm|audio|video|llava|ocr", re.IGNORECASE)
# What names a model, or data that is not here.
_SWAPPED = """
    model model_type template adapters ref_model ref_adapters model_name_or_path adapter_name_or_path
    dataset val_dataset eval_dataset dataset_dir cached_dataset cached_val_dataset custom_dataset_info columns
""".split()  # noqa: SIM905


class Example(NamedTuple):
    name: str
    command: list[str]  # what comes before ms-swift's flags
    settings: dict[str, Any]

    @property
    def stage(self) -> str:
        if not self.command:
            return self.settings.get("stage", "sft")
        return self.value("rlhf_type", "dpo") if self.command[-1] == "rlhf" else self.command[-1]

    @property
    def family(self) -> str:
        if self.stage in ("grpo", "gkd", "ppo"):
            return self.stage.upper()
        return "retrieval" if self.command and self.value("task_type") in _RETRIEVAL else "supervised and preference"

    def value(self, name: str, default: str = "") -> str:
        return (self.settings.get(name) or [default])[0]


def llamafactory_examples(checkout: Path) -> Iterator[Example]:
    for path in sorted(checkout.glob("examples/**/*.yaml")):
        settings = yaml.safe_load(path.read_text())
        if settings.get("do_train") and _MULTIMODAL.search(f"{settings.get('template')} {settings.get('dataset')}"):
            yield Example(str(path.relative_to(checkout)), [], settings)


def swift_examples(checkout: Path) -> Iterator[Example]:
    from swift.model.model_meta import get_matched_model_meta

    for path in sorted(checkout.glob("examples/**/*.sh")):
        for variables, program, command, flags in _COMMAND.findall(_expanded(path.read_text())):
            words, settings, assignments = shlex.split(flags), {}, shlex.split(variables)
            if not words[0].startswith("--"):
                config = yaml.safe_load((checkout / words.pop(0)).read_text())
                assignments += [f"{name}={value}" for name, value in config.pop("ENV", {}).items()]
                settings = {name: value if isinstance(value, list) else [value] for name, value in config.items()}
            for word in words:
                if word.startswith("--"):
                    values = settings[word[2:]] = []
                else:
                    values.append(word)
            example = Example(str(path.relative_to(checkout)), [*assignments, program, command], settings)
            meta = get_matched_model_meta(example.value("model"))
            is_multimodal = meta.is_multimodal if meta else _MULTIMODAL.search(example.value("model"))
            if is_multimodal:
                yield example


def _expanded(script: str) -> str:
    """With each command on one line, no comments, and the variables filled in. Arithmetic is taken to give 1."""
    script = re.sub(r"(?<!\S)#.*", "", script)  # shlex would also take the `#` of `dataset#1000` for a comment
    script = re.sub(r"\\[ \t]*\n", " ", script)
    variables = dict(re.findall(r"^(?:export )?(\w+)=(\S+)$", script, re.MULTILINE))
    script = re.sub(r"\$\(+[^)]*\)+", "1", script)
    return re.sub(r"\$\{?(\w+)\}?", lambda match: variables.get(match[1], "1"), script)


def write_rows(example: Example, folder: Path) -> Path:
    rows = [chat(tag, images=[photo(folder / "a.jpg")]) for tag in tags("a", 8)]
    for row in rows:
        if example.stage == "kto":
            row["label"] = True
        elif example.family == "retrieval":
            row |= {"positive_messages": [[row["messages"].pop()]], "label": 1}
        elif example.family in ("GRPO", "GKD"):
            row["solution"] = "4"
        elif example.stage not in ("sft", "pt") and example.command:
            row["rejected_response"] = "No."
        elif example.stage not in ("sft", "pt"):
            row |= {"chosen": row["messages"].pop(), "rejected": {"role": "assistant", "content": "No."}}
        elif example.command and "num_labels" in example.settings:
            row["label"] = [0] if example.value("problem_type") == "multi_label_classification" else 0
    return Path(write(folder / "a.jsonl", rows))


def arguments_for(example: Example, checkout: Path, job: Job) -> list[str]:
    """What follows `vlm-stream`."""
    kept = {name: value for name, value in example.settings.items() if name not in _SWAPPED}
    if not example.command:
        (config,) = job.arguments()
        ours = json.loads(Path(config).read_text())
        Path(config).write_text(json.dumps(kept | {name: ours[name] for name in _SWAPPED if name in ours}))
        return ["check", config]
    words = job.arguments()
    kept |= {name: [words[words.index(f"--{name}") + 1]] for name in ("model", "model_type", "template", "dataset")}
    if "cached_dataset" in example.settings:
        from datasets import Dataset

        Dataset.from_json(kept.pop("dataset")[0], cache_dir=str(job.out)).save_to_disk(job.out / "cached")
        kept["cached_dataset"] = [job.out / "cached"]
    flags = [str(word) for name, values in kept.items() for word in (f"--{name}", *values)]
    flags = [str(checkout / word) if word.startswith("examples/") else word for word in flags]
    return ["check", "--", *example.command, *flags]


def outcome_of(example: Example, checkout: Path, folder: Path) -> str:
    stage = "sft" if example.command or example.stage == "pt" else example.stage
    needs_megatron = not example.command and "/megatron" in example.name
    job = Job(cached_models(), folder, [write_rows(example, folder)], stage=stage, env={"USE_MCA": str(needs_megatron)})
    status, _ = run_command(arguments_for(example, checkout, job), job, shows_log=False)
    log = (folder / "log.txt").read_text()
    if "Traceback" in log:
        return f"TRACEBACK: {log.splitlines()[-1]}"
    return "served" if status == 0 else log.rpartition("vlm-stream check: ")[2].strip() or f"status {status}"


def main(checkout: Path) -> int:
    families = defaultdict[str, Counter[str]](Counter)
    for example in (swift_examples if HOST == "swift" else llamafactory_examples)(checkout):
        with tempfile.TemporaryDirectory() as folder:
            outcome = outcome_of(example, checkout, Path(folder))
        families[example.family][outcome] += 1
        print(f"{example.name}: {outcome}", flush=True)
    for family, outcomes in families.items():
        for outcome, count in outcomes.most_common():
            print(f"{family}: {count} of {outcomes.total()}: {outcome}")
    return any(outcome.startswith("TRACEBACK") for outcomes in families.values() for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
