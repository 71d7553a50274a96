"""Makes the datasets of TRL's `SFTTrainer` lazy.

The constructor of `SFTTrainer` accepts only a Hugging Face `Dataset`, so the datasets are replaced afterwards.
"""

from functools import partial
from typing import Any

from transformers import Trainer
from transformers.integrations import is_deepspeed_zero3_enabled

from vlm_data_plugin.hosts.chat.datasets import open_dataset
from vlm_data_plugin.hosts.chat.encoder import ChatEncoder
from vlm_data_plugin.hosts.settings import refuse
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets
from vlm_data_plugin.types import Record

_NO_LIMIT = 2**40

_refuse = partial(refuse, how_to_leave="train without vlm-stream")


def is_sft_trainer(trainer: Trainer) -> bool:
    """Returns whether the trainer is TRL's `SFTTrainer` or a subclass, without importing TRL."""
    return any(base.__name__ == "SFTTrainer" and base.__module__.startswith("trl.") for base in type(trainer).__mro__)


def take_over_datasets(trainer: Trainer) -> None:
    """Replaces the trainer's Hugging Face datasets with lazy datasets, and TRL's collator with the encoder's collator.

    If the trainer already has a lazy dataset, the new datasets share that dataset's encoder and options. Otherwise a
    `ChatEncoder` is built from the `SFTConfig`.

    Raises:
        StreamError: If a dataset is already tokenized, or the collator or a setting is not supported.
    """
    given = [*lazy_datasets(trainer.train_dataset), *lazy_datasets(trainer.eval_dataset)]
    has_own_collator = not type(trainer.data_collator).__module__.startswith("trl.")
    if has_own_collator and not given:
        _refuse(
            "a data_collator of your own",
            "the collator expects raw records, but would receive encoded rows. Move its code into an Encoder",
        )
    encoder = given[0].encoder if given else _encoder_for(trainer)
    if isinstance(encoder, ChatEncoder):
        _follow_settings(encoder, trainer)
    if not has_own_collator:
        if not hasattr(encoder, "collate"):
            _refuse("TRL's own collator", f"it expects raw records. Give {type(encoder).__name__} a `collate` method")
        trainer.data_collator = encoder.collate

    args = trainer.args
    seed = args.seed if args.data_seed is None else args.data_seed
    config = given[0].config if given else None

    def lazy(dataset: Any, shuffle: bool = False) -> Any:
        if dataset is None or isinstance(dataset, LazyDataset):
            return dataset
        if "input_ids" in (dataset.column_names or ()):
            _refuse(
                "a dataset that is tokenized",
                "TRL tokenizes a dataset in advance if its first row has no `image` or `images` column",
            )
        convert = dict if given else _as_trl_reads_it
        return open_dataset(dataset, encoder, shuffle=shuffle, seed=seed, convert=convert, config=config)

    trainer.train_dataset = lazy(trainer.train_dataset, getattr(args, "train_sampling_strategy", "") != "sequential")
    if isinstance(trainer.eval_dataset, dict):
        trainer.eval_dataset = {name: lazy(dataset) for name, dataset in trainer.eval_dataset.items()}
    else:
        trainer.eval_dataset = lazy(trainer.eval_dataset)


def _as_trl_reads_it(record: Record) -> Record:
    """Returns the record without its `system` column, because TRL does not treat that column as a system prompt."""
    return {column: value for column, value in record.items() if column != "system"}


def _encoder_for(trainer: Trainer) -> ChatEncoder:
    args = trainer.args
    if not hasattr(trainer.processing_class, "tokenizer"):
        _refuse("a tokenizer for processing_class", "the plugin needs the model's processor")
    waits_for_every_weight = args.world_size > 1 and not args.ddp_find_unused_parameters
    needs_dummy = trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled() or waits_for_every_weight
    return ChatEncoder(trainer.processing_class, args.max_length or _NO_LIMIT, dummy_image=needs_dummy)


def _follow_settings(encoder: ChatEncoder, trainer: Trainer) -> None:
    args = trainer.args
    if args.completion_only_loss is False:
        _refuse("completion_only_loss=False", "the plugin always masks prompts in the loss")
    if args.packing or args.padding_free:
        _refuse("packing or padding_free in SFTConfig", "to pack rows, pass `pack_for` to ChatEncoder instead")
    if not args.assistant_only_loss and not trainer.completion_only_loss:
        announce("Only the answers are in the loss, as with assistant_only_loss. TRL alone would train on every token.")
    if args.max_length not in (None, encoder.limit):
        announce(f"Rows are fitted to the encoder's {encoder.limit:,} tokens, not to max_length={args.max_length}.")
    encoder.pad_multiple = args.pad_to_multiple_of or 1
    encoder.chat_template = getattr(trainer, "chat_template", None)
    encoder.adds_special_tokens = False
