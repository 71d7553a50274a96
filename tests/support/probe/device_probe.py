"""Records how each training step used the device, as a line of PROBE_OUT/device.jsonl. For one rank.

PROBE_KILL      The step before which every worker of the plugin is killed.
"""

import json
import os
from pathlib import Path

import psutil
import torch


def install(trainer_class):
    from vlm_data_plugin.hosts.trainer.context import Transfer

    training_step, send = trainer_class.training_step, Transfer.send
    forks, pinned = [], []  # for each fork, whether CUDA had started; for each batch sent, whether it was pinned

    def probed_send(transfer, batch):
        pinned.append(all(tensor.is_pinned() for tensor in tensors_of(batch) if tensor.numel()))
        return send(transfer, batch)

    def probed_training_step(trainer, model, inputs, *args, **kwargs):
        line = {
            "devices": sorted({tensor.device.type for tensor in tensors_of(inputs)}),
            "workers": [worker.pid for worker in workers()],
            "cuda_at_forks": forks,
            "pinned": pinned,
        }
        if os.environ.get("PROBE_KILL") == str(trainer.state.global_step + 1):
            for worker in workers():
                worker.kill()
        dtypes = set()
        layer = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
        with layer.register_forward_hook(lambda module, args, output: dtypes.add(str(output.dtype))):
            loss = training_step(trainer, model, inputs, *args, **kwargs)
        with Path(os.environ["PROBE_OUT"], "device.jsonl").open("a") as file:
            file.write(json.dumps(line | {"dtypes": sorted(dtypes), "loss": loss.item()}) + "\n")
        return loss

    trainer_class.training_step, Transfer.send = probed_training_step, probed_send
    os.register_at_fork(before=lambda: forks.append(torch.cuda.is_initialized()))


def tensors_of(batch):
    return [value for value in batch.values() if isinstance(value, torch.Tensor)]


def workers():
    """They are the children of the rank's fork server. Unlike a compiler's pool, that has the rank's command line."""
    rank = psutil.Process()
    return [worker for child in rank.children() if child.cmdline() == rank.cmdline() for worker in child.children()]
