"""Trains an EAGLE3 draft model for a Qwen-VL target with AngelSlim 0.3, loading lazily.

    torchrun --nproc-per-node 8 examples/angelslim_eagle3.py --target Qwen/Qwen3-VL-2B-Instruct \\
        --draft_config qwen3-vl-2b-eagle3-mrope.json --data train.jsonl --output_dir out --bf16 \\
        --per_device_train_batch_size 1

AngelSlim's own code encodes and collates each row. Its rows have a `loss_mask` and no `labels`.
On a CPU, with a tiny Qwen3-VL, it has been run from start to finish at a length of 1024, and at 8192 with all but
the model's step. It has not been run on a GPU.
"""

from pathlib import Path

import torch
from angelslim.compressor import speculative
from angelslim.compressor.speculative.train.data.chat_templates import string_to_chat_template_type
from angelslim.compressor.speculative.train.data.dataset_builder.online_dataset_builder import OnlineVLMDatasetBuilder
from transformers import HfArgumentParser, TrainingArguments

from vlm_data_plugin import BadRow, Encoded, Encoder, attach, chat_messages, open_dataset, scan


class AngelSlimEncoder(Encoder):
    def __init__(self, builder, max_length, template):
        self.limit = max_length
        self.grounds_in_pixels = template != "qwen3_vl"  # whose positions are on a scale up to 1000
        self._builder = builder

    def encode(self, row):
        messages = chat_messages(row, image_paths=True)
        features = self._builder._process_single_conversation(messages)
        if features is None:
            raise BadRow("rejected by the template", "AngelSlim cannot encode it. Its own message is in the log.")
        features["messages"] = messages  # keeps the files of shrunk images until the collator has read them
        return Encoded(features["input_ids"][0].tolist(), bool(features["loss_mask"].any()), lambda: features)


def main():
    parser = HfArgumentParser(TrainingArguments)
    parser.add_argument("--target", required=True)
    parser.add_argument("--draft_config", required=True)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--max_length", type=int, default=8192)
    parser.add_argument("--template", default="qwen3_vl")
    parser.add_argument("--embed_weight_key", default="model.language_model.embed_tokens.weight")
    parser.add_argument("--test_length", type=int, default=7, help="draft steps that are unrolled in training")
    args, own = parser.parse_args_into_dataclasses()

    config = speculative.DraftModelConfig.from_file(own.draft_config)
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    target = speculative.create_target_model(
        "hf", own.target, modal_type="VLM", torch_dtype=dtype, target_model_type=config.target_model_type
    )
    draft = speculative.create_draft_model(config).to(dtype)
    draft.load_embed_weights(own.target, own.embed_weight_key)
    draft.freeze_embed_weights()

    # AngelSlim would cut through an image at its own limit, so it gets none.
    template = string_to_chat_template_type(own.template)
    builder = OnlineVLMDatasetBuilder(target.tokenizer, max_length=2**30, chat_template_type=template)
    dataset = open_dataset(own.data, AngelSlimEncoder(builder, own.max_length, own.template), seed=args.seed)

    mapping = Path(args.output_dir, "vocab_mapping_cache.pt")
    with args.main_process_first(local=False):
        rows = scan(dataset, lambda row: {name: row[name] for name in ("input_ids", "loss_mask")})
        draft.build_vocab_mapping(_Sized(rows, len(dataset)), str(mapping))

    trainer = speculative.Eagle3TrainerFactory.create(
        training_mode="online",
        modal_type="VLM",
        draft_model=draft,
        target_model=target,
        length=own.test_length,
        draft_model_config=config,
        args=args,
        train_dataset=dataset,
        data_collator=builder.get_data_collator(),
    )
    attach(trainer)
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()


class _Sized:
    """AngelSlim prints the length of what it counts tokens in."""

    def __init__(self, rows, length):
        self._rows, self._length = rows, length

    def __iter__(self):
        return self._rows

    def __len__(self):
        return self._length


if __name__ == "__main__":
    main()
