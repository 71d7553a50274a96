"""Records each batch that reaches a model, with or without the plugin, as a line of PROBE_OUT/rank<N>.jsonl.

PROBE_STEP      Seconds to sleep in place of the model's step. Unset, the model really runs.
PROBE_DIGESTS   0 leaves out the digests of tensors, which cost CPU time.
PROBE_KEEP      1 also saves each batch, as PROBE_OUT/batch<N>.pt.
PROBE_EVERY     Adds CPU time, memory and open files to the first step and every Nth after it.
PROBE_ROOT      The process that launched the run, whose descendants' CPU time is added up.
PROBE_RAY       The number of workers for LLaMA-Factory's Ray mode, which does not start on CPUs by itself.
PROBE_GLOO      1 makes DeepSpeed runs use the CPU backend, which accelerate would not pick.
PROBE_FSDP      1 turns FSDP on for CPUs, which accelerate does only for accelerators. It needs PROBE_GLOO.
PROBE_SIGNAL    A signal and a step, such as "TERM 3". The first rank and its workers get it in the middle of that step.
PROBE_KERNELS   0 does without the compiled kernels, as an install with no compiler does.
PROBE_GRADIENTS 1 saves the loss and the gradient of each step, as a list in PROBE_OUT/gradients.pt.
PROBE_LOSSES    1 computes the loss of each answer from the logits, as lines of PROBE_OUT/losses<N>.jsonl.
PROBE_DEVICE    1 also records what happens on the device. See `device_probe`.
"""

import contextlib
import json
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch
import xxhash

TAG = re.compile(r"([a-z]+-\d+):")

fetching_seconds = 0.0


def install(trainer_class):
    training_step, prediction_step = trainer_class.training_step, trainer_class.prediction_step

    def probed_training_step(trainer, model, inputs, *args, **kwargs):
        record(trainer, "train", inputs)
        name, _, step = os.environ.get("PROBE_SIGNAL", "").partition(" ")
        if step == str(trainer.state.global_step + 1) and trainer.args.process_index == 0:
            del os.environ["PROBE_SIGNAL"]
            for process in *psutil.Process().children(recursive=True), psutil.Process():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.Signals[f"SIG{name}"])
            time.sleep(3.5)  # transformers waits 3 seconds before it asks for a checkpoint
        if "PROBE_STEP" not in os.environ:
            if os.environ.get("PROBE_GRADIENTS"):
                return with_gradients(trainer, model, lambda: training_step(trainer, model, inputs, *args, **kwargs))
            with noting_losses(trainer, "train", inputs):
                return training_step(trainer, model, inputs, *args, **kwargs)
        time.sleep(float(os.environ["PROBE_STEP"]))
        return torch.zeros((), device=trainer.args.device)

    def probed_prediction_step(trainer, model, inputs, *args, **kwargs):
        if "labels" in inputs:  # generation has none
            record(trainer, "eval", inputs)
        if "PROBE_STEP" not in os.environ:
            with noting_losses(trainer, "eval", inputs):
                return prediction_step(trainer, model, inputs, *args, **kwargs)
        return torch.zeros((), device=trainer.args.device), None, None

    def probed_batch_samples(*args, **kwargs):
        global fetching_seconds
        started = time.thread_time()
        samples = batch_samples(*args, **kwargs)
        fetching_seconds += time.thread_time() - started
        return samples

    batch_samples, trainer_class.get_batch_samples = trainer_class.get_batch_samples, probed_batch_samples
    trainer_class.training_step, trainer_class.prediction_step = probed_training_step, probed_prediction_step
    if os.environ.get("PROBE_KERNELS") == "0":
        from vlm_data_plugin.media import kernels

        kernels.compiled = lambda: None
    if os.environ.get("PROBE_DEVICE"):
        import device_probe

        device_probe.install(trainer_class)
    if os.environ.get("PROBE_GLOO"):
        from accelerate import DistributedType, PartialState

        PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    if os.environ.get("PROBE_FSDP"):
        allow_fsdp_on_cpus()


@contextlib.contextmanager
def noting_losses(trainer, split, inputs):
    """Works in float64 without `cross_entropy`, and finds the rows by the tags in their answers."""
    if not os.environ.get("PROBE_LOSSES"):
        yield
        return
    targets, outputs = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=-100), []
    head = trainer.model.get_output_embeddings()
    with head.register_forward_hook(lambda module, args, output: outputs.append(output.detach().double())):
        yield
    (logits,), wanted = outputs, targets[targets >= 0]
    if len(logits) == 1 and logits.shape[1] <= len(wanted) + 1:  # ms-swift computes only the logits that it needs
        logits = logits[0, : len(wanted)]
    else:
        logits = logits[targets[:, -logits.shape[1] :] >= 0]
    token_losses = logits.logsumexp(1) - logits[torch.arange(len(wanted)), wanted]
    is_label, counts = torch.unique_consecutive(targets.flatten() >= 0, return_counts=True)
    tokenizer, counts = (
        getattr(trainer.processing_class, "tokenizer", trainer.processing_class),
        counts[is_label].tolist(),
    )
    with Path(os.environ["PROBE_OUT"], f"losses{trainer.args.process_index}.jsonl").open("a") as file:
        for answer, own in zip(wanted.split(counts), token_losses.split(counts), strict=True):
            line = {"split": split, "step": trainer.state.global_step + 1, "sum": own.sum().item(), "labels": len(own)}
            file.write(json.dumps(line | {"tag": TAG.findall(tokenizer.decode(answer))[0]}) + "\n")


losses, saved_steps = [], []


def with_gradients(trainer, model, training_step):
    """DeepSpeed updates the weights and clears the gradient inside the training step, so its `step` is wrapped."""
    gradients = []

    def note(gradient_of):
        if trainer.accelerator.sync_gradients:
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            gradients.extend(each.flatten().clone() for each in map(gradient_of, weights) if each is not None)

    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_grad

        model.step = lambda: (note(safe_get_full_grad), type(model).step(model))
    losses.append(loss := training_step())
    if not trainer.is_deepspeed_enabled:
        note(lambda weight: weight.grad)
    if trainer.accelerator.sync_gradients:
        saved_steps.append((trainer.accelerator.gather(sum(losses)[None]).mean().item(), torch.cat(gradients)))
        losses.clear()
        if trainer.args.process_index == 0:
            torch.save(saved_steps, Path(os.environ["PROBE_OUT"], "gradients.pt"))
    return loss


def allow_fsdp_on_cpus():
    import accelerate.utils
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    initialise = AcceleratorState.__init__

    def initialise_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initialise_with_fsdp
    for module in accelerate.utils, sys.modules.get("swift.arguments.sft_args", accelerate.utils):
        module.enable_fsdp_ram_efficient_loading = lambda: None


def allow_ray_on_cpus(tuner):
    """LLaMA-Factory would ask for ten CPUs for each CPU of the cluster, and then for a CUDA device."""
    if workers := os.environ.get("PROBE_RAY"):
        placement_group = tuner.get_placement_group
        tuner.get_placement_group = lambda devices: placement_group(int(workers))
        tuner.get_torch_device = lambda: torch.cpu


def record(trainer, split, inputs):
    processor = trainer.processing_class or trainer.target_model.tokenizer  # AngelSlim keeps it there
    tokenizer = getattr(processor, "tokenizer", processor)
    if isinstance(inputs, list):  # prompts, which `rollout_probe` records
        return None
    if "kto_tags" in inputs or "completion_labels" in inputs:
        return record_kto(trainer, split, inputs, tokenizer)
    labels = inputs.get("labels")
    if labels is None or labels.dim() == 1 or labels.is_floating_point():  # rewards have none, and classes are no text
        labels = inputs["input_ids"]
    answers = [tokenizer.decode(row[row >= 0]) for row in labels]
    mask = inputs.get("attention_mask")
    line = {
        "split": split,
        "step": trainer.state.global_step + 1,
        "tags": [tag for answer in answers for tag in TAG.findall(answer)],
        "answers": answers,
        "lengths": (torch.ones_like(inputs["input_ids"]) if mask is None or mask.dim() > 2 else mask != 0)
        .sum(-1)
        .flatten()
        .tolist(),
        "rate": trainer.optimizer and trainer.optimizer.param_groups[0]["lr"],
        "padded": inputs["input_ids"].numel(),
        "time": time.time(),
        "training_cpu": time.thread_time(),
        "fetching_cpu": fetching_seconds + time.process_time() - time.thread_time(),
    }
    if os.environ.get("PROBE_DIGESTS") != "0":
        line["tensors"] = digest(inputs)
    if os.environ.get("PROBE_KEEP"):
        torch.save(dict(inputs), Path(os.environ["PROBE_OUT"], f"batch{trainer.state.global_step}.pt"))
    if "PROBE_EVERY" in os.environ and trainer.state.global_step % int(os.environ["PROBE_EVERY"]) == 0:
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        line["pss"], line["files"] = (
            total(tree, lambda p: p.memory_full_info().pss),
            total(tree, psutil.Process.num_fds),
        )
        line["cpu"] = total(psutil.Process(int(os.environ.get("PROBE_ROOT", os.getppid()))).children(True), cpu_seconds)
        line["loader_cpu"] = total(tree[1:], cpu_seconds)
        prefetcher = getattr(trainer.callback_handler.train_dataloader, "prefetcher", None)
        line["guard_cpu"] = prefetcher and prefetcher.guard.cpu_seconds
    return write_line(trainer, line)


def record_kto(trainer, split, inputs, tokenizer):
    """`prompts` and `lengths` are those of the first row, with its own answer and with the borrowed answer."""
    prefixes = ("", "kl_") if "kto_tags" in inputs else ("completion_", "KL_completion_")
    line = {
        "split": split,
        "step": trainer.state.global_step + 1,
        "tensors": digest(inputs),
        "prompts": [],
        "lengths": [],
    }
    line["desirable"] = list(map(bool, inputs.get("kto_tags", inputs.get("label"))))
    for name, prefix in zip(("tags", "borrowed"), prefixes, strict=True):
        tokens, labels, mask = (inputs[prefix + key] for key in ("input_ids", "labels", "attention_mask"))
        line[name] = [tag for row in labels for tag in TAG.findall(tokenizer.decode(row[row >= 0]))]
        line["prompts"].append(tokens[0][(labels[0] < 0) & (mask[0] > 0)].tolist())
        line["lengths"].append(int(mask[0].sum()))
    write_line(trainer, line)


def write_line(trainer, line):
    with Path(os.environ["PROBE_OUT"], f"rank{trainer.args.process_index}.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")


def digest(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return f"{value.dtype} {list(value.shape)} {xxhash.xxh3_64_hexdigest(data)}"
    if isinstance(value, Mapping):
        return {key: digest(inner) for key, inner in value.items()}
    return list(map(digest, value)) if isinstance(value, list | tuple) else repr(value)


def cpu_seconds(process):
    """With those of its children that have finished."""
    return sum(process.cpu_times()[:4])


def total(processes, measure):
    result = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            result += measure(process)
    return result
