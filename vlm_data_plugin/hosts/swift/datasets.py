"""Turns ms-swift's dataset options into a `DataSpec`. Each option means the same as in stock ms-swift."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vlm_data_plugin.config import read_config
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.per_dataset import options_by_dataset
from vlm_data_plugin.hosts.spec import DataSpec
from vlm_data_plugin.hosts.swift import kto, prompts, retrieval
from vlm_data_plugin.hosts.swift.encoder import TemplateEncoder
from vlm_data_plugin.hosts.swift.rows import PreprocessorReader, Samples
from vlm_data_plugin.hosts.swift.sources import Opened, open_source
from vlm_data_plugin.hosts.swift.tables import HostDataset, cached_names, load_cached, parse_cached_name, parse_name
from vlm_data_plugin.hosts.swift.versions import (
    GENERATING_STAGES,
    SftArguments,
    Template,
    generates_to_evaluate,
    stage_of,
)
from vlm_data_plugin.log import show_messages
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.media.frame_cache import FrameCache
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.sampling.phases import Strategy
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import is_url, redact

USER_FLAGS = "vlm_stream_user_flags"  # the attribute of the arguments that holds `UserFlags`; never saved

_READERS = {"kto": kto.KtoReader, "grpo": prompts.PromptReader, "gkd": prompts.PromptReader}
_STRATEGIES: dict[str, Strategy] = {"first_exhausted": "under", "all_exhausted": "over"}


class UserFlags(NamedTuple):
    """The flags as the user gave them, before ms-swift or the plugin changed their values."""

    streaming: bool
    deletes_long_rows: bool  # whether the user asked for `--truncation_strategy delete`, which is also the default


class Describer:
    """Opens the sources of one run and describes the run's data, without decoding any media.

    Args:
        args: ms-swift's arguments, with the `USER_FLAGS` attribute set.
        spot_checks: Whether to raise an error at start-up for a dataset whose media files are missing.
    """

    def __init__(self, args: SftArguments, spot_checks: bool = True) -> None:
        typed: UserFlags = getattr(args, USER_FLAGS)
        self._args = args
        self._streaming = typed.streaming
        # The options cannot be read any earlier, because ms-swift must first export --model_kwargs to the environment.
        config = read_config(overflow="skip" if typed.deletes_long_rows else "fit")
        show_messages(config.log_level)
        listed = {name: [name, parse_name(name).dataset] for name in (*args.dataset, *args.val_dataset)}
        listed |= {name: [name, parse_cached_name(name).dataset] for name in cached_names(args)}
        self._options = options_by_dataset(config, listed)
        self._cache = Cache(config.cache_dir, config.cache_bytes)
        self._config = replace(config, max_bad_fraction=0) if args.strict else config
        self._spot_checks = spot_checks

    def describe(self, template: Template) -> DataSpec:
        """Opens every dataset of the run, and returns a `DataSpec` whose encoders use `template`."""
        args, config = self._args, self._config
        training = [self._component(name, args.dataset_shuffle) for name in (*args.cached_dataset, *args.dataset)]
        validation = [self._component(name, args.dataset_shuffle) for name in args.cached_val_dataset]
        validation += [self._component(name, args.val_dataset_shuffle) for name in args.val_dataset]
        holds_out, frame_cache = bool(args.dataset and args.split_dataset_ratio), FrameCache.of(config)
        encoder: TemplateEncoder
        evaluation_encoder: TemplateEncoder
        if args.task_type in retrieval.TASKS:
            encoder = evaluation_encoder = retrieval.RetrievalEncoder(template, frame_cache)
        elif stage_of(args) in GENERATING_STAGES:
            if config.balance == "rows":
                raise StreamError("Prompts cannot be balanced, since their lengths are not known. Set balance to auto.")
            columns = prompts.columns_of([*training, *validation])
            encoder = evaluation_encoder = prompts.PromptEncoder(template, args, columns, frame_cache)
        elif stage_of(args) == "kto":
            encoder = evaluation_encoder = kto.KtoEncoder(template, args.loss_type != "apo_zero_unpaired", frame_cache)
        else:
            pack_length = args.packing_length if args.packing and training else None
            encoder = TemplateEncoder(template, pack_length=pack_length, frame_cache=frame_cache)
            evaluation_encoder = TemplateEncoder(template, generates_to_evaluate(args), frame_cache=frame_cache)
        return DataSpec(
            training=training,
            evaluation=validation,
            count_held_out=self._validation_counts if holds_out else None,
            encoder=encoder,
            evaluation_encoder=evaluation_encoder,
            config=config,
            seed=args.data_seed,
            evaluation_seed=args.data_seed,
            shuffle=args.dataset_shuffle or args.train_dataloader_shuffle,
            strategy=_STRATEGIES[args.stopping_strategy] if args.interleave_prob else "concat",
            weights=args.interleave_prob,
        )

    def _validation_counts(self, components: Sequence[MixtureComponent]) -> list[int]:
        """Returns how many rows to hold out of each dataset.

        The count is 0 for a cached dataset, which was already split when it was exported.
        """
        ratio, cached = self._args.split_dataset_ratio, self._args.cached_dataset
        return [0 if each.key in cached else max(int(each.subset.distinct * ratio), 1) for each in components]

    def _component(self, name: str, shuffle: bool) -> MixtureComponent:
        """Opens the dataset `name`, and returns a component with the dataset's reader and selected rows."""
        args = self._args
        if name in cached_names(args):
            syntax = parse_cached_name(name)
            opened, place = Opened(Table(load_cached(syntax.dataset), syntax.dataset), None), syntax.dataset
            is_drawn = bool(syntax.dataset_sample)
        else:
            syntax = parse_name(name)
            opened = open_source(syntax, args, self._cache, self._streaming)
            place = redact(syntax.dataset) if is_url(name) else HostDataset(syntax, args).place.dataset
            is_drawn = any((syntax.dataset_sample, args.split_dataset_ratio, name in args.val_dataset))
        source, preprocessor, files, is_folder = opened
        key = derive_key(args.data_seed, "selection") if shuffle and is_drawn else None

        def select(source: Source) -> Subset:
            return Subset.of(len(source), key).sample(syntax.dataset_sample or len(source))

        options, finder = self._options[name], MediaFinder(self._cache)
        is_retrieval = args.task_type in retrieval.TASKS
        reader_class = retrieval.RetrievalReader if is_retrieval else _READERS.get(stage_of(args), PreprocessorReader)
        reader = reader_class(preprocessor, place, args, finder, self._config.overridden(options))
        component = MixtureComponent(
            redact(name),
            source,
            reader,
            select(source),
            options,
            files,
            is_folder,
            name,
            select,
            None if is_retrieval else Samples(reader),
            witnesses=finder.witnesses,
        ).with_functions(self._config)
        if self._spot_checks:
            component.require_media(self._config, "Set ROOT_IMAGE_DIR to the folder that the paths start from.")
        return component
