"""An ms-swift plugin that records what GRPO and GKD generate for and train on, in PROBE_OUT/rank<N>.jsonl.

The split `train` or `eval` has a line for each micro-batch whose loss is computed. The split `requests` has a line for
each call of the rollout engine, and `rewards` has the columns of each call of the reward function `probe`.

PROBE_VLLM=1 stands in for vLLM, which needs a GPU. Each request is then also encoded as vLLM's engine encodes it: with
the engine's template in this process, and with a plain template after the request has passed through JSON.
"""

import copy
import dataclasses
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import torch
import trainer_probe
import xxhash
from swift.infer_engine.protocol import RolloutInferRequest
from swift.rewards import ORM, orms
from swift.rlhf_trainers import GKDTrainer, GRPOTrainer
from swift.rlhf_trainers.rollout_mixin import RolloutTrainerMixin
from swift.template import Template
from trainer_probe import TAG, digest

from vlm_data_plugin.hosts.swift.prompts import PromptEncoder
from vlm_data_plugin.hosts.swift.splicing import Splicer
from vlm_data_plugin.patching import assigned


def note(split, **line):
    with Path(os.environ["PROBE_OUT"], f"rank{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        file.write(json.dumps({"split": split} | line, default=lambda value: type(value).__name__) + "\n")


class Reward(ORM):
    """Gives each row its `score`. Unless the row is `flat`, its copies get 0 and 1 in turn on top of that."""

    def __call__(self, completions, trainer_state, **columns):
        kept = {name: values for name, values in columns.items() if not name.endswith(("_id", "_ids"))}
        tags = [TAG.findall(str(messages))[0] for messages in columns["messages"]]
        kept["messages"] = [messages[:-1] for messages in columns["messages"]]
        note("rewards", step=trainer_state.global_step + 1, tags=tags, columns=kept)
        scores, flat = (columns.get(name, [None] * len(tags)) for name in ("score", "flat"))
        return [
            (score or 0) + (not is_flat) * (number % 2)
            for number, (score, is_flat) in enumerate(zip(scores, flat, strict=True))
        ]


orms["probe"] = Reward


def probe_loss(trainer_class):
    compute_loss = trainer_class.compute_loss

    def probed(trainer, model, inputs, *args, **kwargs):
        batch = (inputs[0] if isinstance(inputs, list) else inputs)["model_inputs"]
        texts = trainer.template.tokenizer.batch_decode(batch["input_ids"])
        line = {"step": trainer.state.global_step + 1, "tags": [TAG.findall(text)[0] for text in texts]}
        line |= {"tensors": digest(batch), "padded": batch["input_ids"].shape[1], "calls_with_media": calls_with_media}
        line["media_cpu"] = sum(media_seconds) + trainer_probe.fetching_seconds
        loss = compute_loss(trainer, model, inputs, *args, **kwargs)
        note("train" if model.training else "eval", **line, loss=loss.item())
        return loss

    trainer_class.compute_loss = probed


def pixels_in(features):
    media = [*features.get("images", ()), *features.get("videos", ())]
    arrays = [np.ascontiguousarray(item[0] if isinstance(item, tuple) else item) for item in media]
    return [features["input_ids"], [[each.shape, xxhash.xxh3_64_hexdigest(each)] for each in arrays]]


def probed_infer(trainer, infer_requests, *args, **kwargs):
    line = {
        "step": trainer.state.global_step + 1,
        "tags": [TAG.findall(str(each.messages))[0] for each in infer_requests],
    }
    if os.environ.get("PROBE_VLLM"):
        sent = [RolloutInferRequest(**json.loads(json.dumps(dataclasses.asdict(each)))) for each in infer_requests]
        server = copy.copy(trainer.engine.template)
        vars(server).pop("encode", None)
        line["server"] = [digest(server.encode(request)) for request in sent]
        line["engine"] = [digest(trainer.engine.template.encode(request)) for request in infer_requests]
        with assigned(server, "mode", "vllm"), assigned(trainer.engine.template, "mode", "vllm"):
            line["vllm_alone"] = [pixels_in(server.encode(request, True)) for request in sent]
            before = calls_with_media
            line["vllm"] = [pixels_in(trainer.engine.template.encode(request, True)) for request in infer_requests]
            line["vllm_decodes"] = calls_with_media - before
    note("requests", **line)
    torch.manual_seed(line["step"])  # stock's DataLoader takes a number from this generator, and the plugin does not
    return engine_infer(trainer, infer_requests, *args, **kwargs)


def counted_encode(template, inputs):
    global calls_with_media
    calls_with_media += inputs.is_multimodal
    return encode_truncated(template, inputs)


def timed(function):
    """Adds up the CPU time of the outermost calls, also in the threads in which the engine encodes."""

    def call(*args, **kwargs):
        if getattr(timing, "is_on", False):
            return function(*args, **kwargs)
        started = time.thread_time()
        with assigned(timing, "is_on", True):
            result = function(*args, **kwargs)
        media_seconds.append(time.thread_time() - started)
        return result

    return call


calls_with_media, media_seconds, timing = 0, [], threading.local()
engine_infer, RolloutTrainerMixin._engine_infer = RolloutTrainerMixin._engine_infer, probed_infer
encode_truncated, Template._encode_truncated = Template._encode_truncated, counted_encode
Template.encode, Template.data_collator, Splicer.encode = map(
    timed, (Template.encode, Template.data_collator, Splicer.encode)
)
probe_loss(GRPOTrainer)
probe_loss(GKDTrainer)
if os.environ.get("PROBE_VLLM"):
    PromptEncoder._has_colocated_vllm = property(lambda self: True, lambda self, value: None)
